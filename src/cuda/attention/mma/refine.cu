#include "cuda/attention/mma/families.h"
#include "cuda/attention/mma/refine_loop.cuh"

namespace seqkern::cuda {
namespace mma {
namespace {

struct PackedTiles {
  template <class Shape>
  __device__ __forceinline__ float lse(const RefineParameters& parameters, const Job& job, int row) const {
    const AttentionBackwardProblem& problem = parameters.problem;
    const auto rows = PackedQueries::of(job, parameters.work, problem.q_len, Shape::kRows);
    row = min(row, rows.count - 1);
    return *static_cast<const float*>(problem.lse.at(rows.item, rows.head(row), rows.query(row)));
  }

  template <class Shape>
  __device__ __forceinline__ KeyWalk<Shape> walk(const RefineParameters& parameters, const Job& job) const {
    return {parameters.problem, parameters.work, job};
  }
};

}  // namespace
}  // namespace mma

void refine_terms(const Queue& queue, CudaPath path, const AttentionBackwardProblem& problem, int* findings) {
  mma::launch_refinement<256>(queue, path, problem, mma::PackedTiles{}, findings);
}

}  // namespace seqkern::cuda
