// A product that no kernel could take as it is runs in pieces, through the workspace:
//
// - A long sum would wrap around in int32, or drift in f32. It is cut into parts, which a kernel takes as a
//   batch. The parts' sums are then added more widely.
// - A GPU multiplies operands of one type, and scales by k in that type. Where f16 lacks the range for that,
//   or the types differ, it gets f32 copies.
// - A scale below f32's normal numbers is applied in two steps.
// - Kernels multiply bytes as they are, and one operand at most is u8. Zero points are taken out of the sums
//   afterwards, by way of each operand's own sums. An operand becomes i8 in a copy, with another zero point.
// - A GPU adds a bias, or what out held, to the finished sums, before they are rounded.
#pragma once

#include <vector>

#include "backend/backend.h"
#include "backend/matmul_problem.h"

namespace seqkern {

// Wider error bounds allow longer parts. A kWideGradient is kept in the type of sums, but has the bound of
// its operands' type.
enum class ProductRole : uint8_t { kResult, kGradient, kWideGradient };

// How a product runs, whole or in pieces. As a Kernel, it serves any with the same layouts and alignment.
class MatmulKernels {
 public:
  MatmulKernels() = default;
  MatmulKernels(const Backend& backend, const MatmulProblem& problem, ProductRole role);

  const char* name() const { return whole_.name; }
  size_t workspace_size() const { return whole_.workspace_size; }
  void run(const Backend& backend, const MatmulProblem& problem, std::byte* workspace) const;

 private:
  ProductRole role_ = ProductRole::kResult;
  Kernel<MatmulProblem> whole_{};
  // For each kind of piece, in the order of their use. Empty for a whole product.
  std::vector<std::vector<Kernel<MatmulProblem>>> of_pieces_;
};

}  // namespace seqkern
