#include "cuda/attention/mma/refine_loop.cuh"
#include "cuda/longformer/mma_passes.h"
#include "cuda/longformer/walk.cuh"

namespace seqkern::cuda::longformer {
namespace {

struct TokenTiles {
  TokenPass pass;

  template <class Shape>
  __device__ __forceinline__ float lse(const mma::RefineParameters& parameters, const mma::Job& job,
                                       int row) const {
    const int place = job.tile * Shape::kRows + row;
    // Without branches, the loads of many rows are under way at once.
    const bool exists = row < Shape::kRows && place < pass.row_count(job.item);
    const int token = exists && pass.gathers_rows ? pass.index.positions(job.item)[place] : place;
    const float lse =
        __ldcg(static_cast<const float*>(parameters.problem.lse.at(job.item, job.head, exists ? token : 0)));
    return exists ? lse : -INFINITY;
  }

  template <class Shape>
  __device__ __forceinline__ TokenWalk<Shape> walk(const mma::RefineParameters& parameters,
                                                   const mma::Job& job) const {
    return {parameters.problem, pass, parameters.work, job, job.tile, 1};
  }
};

}  // namespace

void refine_terms(const Queue& queue, CudaPath path, const AttentionBackwardProblem& problem,
                  const TokenPass& pass) {
  mma::launch_refinement<kMostChannels>(queue, path, problem, TokenTiles{pass}, nullptr);
}

}  // namespace seqkern::cuda::longformer
