#include "cuda/attention/mma/refine_loop.cuh"
#include "cuda/longformer/mma_passes.h"
#include "cuda/longformer/walk.cuh"

namespace seqkern::cuda::longformer {
namespace {

struct TokenTiles {
  TokenPass pass;

  template <class Shape>
  __device__ __forceinline__ auto lse_of_rows(const mma::RefineParameters& parameters,
                                              const mma::Job& job) const {
    const ConstHeadsView& lse = parameters.problem.lse;
    const int count = pass.gathers_rows ? pass.row_count(job.item) : pass.index.length;
    const int* positions = pass.gathers_rows ? pass.index.positions(job.item) : nullptr;
    // Without branches, the loads of many rows are under way at once.
    return [=, first = static_cast<const float*>(lse.at(job.item, job.head, 0)), stride = lse.token_stride,
            first_place = job.tile * Shape::kRows](int row) {
      const int place = first_place + row;
      const int token = place >= count ? 0 : positions ? positions[place] : place;
      const float value = __ldcg(first + token * stride);
      return place < count ? value : -INFINITY;
    };
  }

  template <class Shape>
  __device__ __forceinline__ TokenWalk<Shape> walk(const mma::RefineParameters& parameters,
                                                   const mma::Job& job) const {
    return {parameters.problem, pass, job, job.tile, 1};
  }
};

}  // namespace

void refine_terms(const Queue& queue, CudaPath path, const AttentionBackwardProblem& problem,
                  const TokenPass& pass, int64_t most_rows) {
  const Schedule schedule =
      token_schedule(problem, mma::variant_of(mma::Pass::kRefinement, path, problem), most_rows);
  mma::launch_refinement<kMostChannels>(queue, path, problem, schedule, TokenTiles{pass}, nullptr);
}

}  // namespace seqkern::cuda::longformer
