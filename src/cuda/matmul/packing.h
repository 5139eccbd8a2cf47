// An operand that a fast kernel cannot read is first copied to the workspace, in aligned lines along k. The
// copy of a broadcast operand stays broadcast. A product whose copies would be large is done piece by piece.
#pragma once

#include <cstddef>
#include <optional>

#include "backend/matmul_problem.h"
#include "cuda/candidate.h"

namespace seqkern::cuda::matmul {

// Which operands are copied. Scales by k go into the copy of y if there is one, and else into that of x.
struct Packing {
  bool x;
  bool y;
};

// The bytes of x's copy.
int64_t packed_size(const MatmulProblem& problem);

// `kernel_workspace` is that of the kernel which reads the copies. Empty if no piece is small enough.
std::optional<size_t> packed_workspace(const MatmulProblem& problem, const DeviceInfo& device,
                                       Packing packing,
                                       size_t (*kernel_workspace)(const MatmulProblem&, const DeviceInfo&));

void launch_packed(const Queue& queue, const MatmulProblem& problem, std::byte* workspace, Packing packing,
                   Launcher<MatmulProblem> launch_kernel);

// Copies the x of `problem` to the x of `packed`, times any scales by k.
void pack_x(const Queue& queue, const MatmulProblem& problem, const MatmulProblem& packed);

}  // namespace seqkern::cuda::matmul
