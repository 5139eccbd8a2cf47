// What every matmul kernel receives.
#pragma once

#include <cstddef>
#include <cstdint>

#include "cuda/matmul/families.h"

namespace seqkern::cuda::matmul {

struct Results {
  void* data;
  DType dtype;
  float scale;
  const float* scales;  // Null, or those of the finished sums, in place of `scale`.
};

struct Product {
  const void* x;
  const void* y;
  DType x_dtype;
  DType y_dtype;
  const float* term_scales;  // Null, or the scales by k.
  Results out;
  MatmulLoops loops;
  int64_t steps_per_part;
  int64_t part_stride;  // In out.
};

Results results_of(const MatmulProblem& problem);

// Where a kernel's sums go: to the problem's out, or with a split to the workspace, unscaled.
Product make_product(const MatmulProblem& problem, const MatmulLoops& loops, const DepthSplit& split,
                     std::byte* workspace);

// Follows the kernel, and does nothing without a split.
void add_parts(const Queue& queue, const MatmulProblem& problem, const MatmulLoops& loops,
               const DepthSplit& split, const std::byte* workspace);

}  // namespace seqkern::cuda::matmul
