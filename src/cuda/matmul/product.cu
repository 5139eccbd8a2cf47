#include "cuda/matmul/families.h"
#include "cuda/matmul/product.h"

namespace seqkern::cuda::matmul {

Results results_of(const MatmulProblem& problem) {
  return {problem.out, problem.out_dtype, static_cast<float>(problem.scale),
          scales_terms(problem) ? nullptr : static_cast<const float*>(problem.scales.data)};
}

Product make_product(const MatmulProblem& problem, const MatmulLoops& loops, const DepthSplit& split,
                     std::byte* workspace) {
  const bool is_split = split.parts > 1;
  const Results partial_sums{workspace, sum_type_of(problem), 1, nullptr};
  return {.x = problem.x,
          .y = problem.y,
          .x_dtype = problem.x_dtype,
          .y_dtype = problem.y_dtype,
          .term_scales = scales_terms(problem) ? static_cast<const float*>(problem.scales.data) : nullptr,
          .out = is_split ? partial_sums : results_of(problem),
          .loops = is_split ? loops.with_dense_out() : loops,
          .steps_per_part = split.steps_per_part,
          .part_stride = loops.results()};
}

}  // namespace seqkern::cuda::matmul
