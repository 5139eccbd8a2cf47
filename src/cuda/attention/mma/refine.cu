#include "cuda/attention/mma/families.h"
#include "cuda/attention/mma/refine_loop.cuh"

namespace seqkern::cuda {
namespace mma {
namespace {

struct GroupedTiles {
  template <class Shape>
  __device__ __forceinline__ auto lse_of_rows(const RefineParameters& parameters, const Job& job) const {
    const Blocks& blocks = parameters.blocks;
    const auto rows = GroupedQueries::of(job, blocks.schedule.sequence(job.item, parameters.problem),
                                         blocks.group, Shape::kRows);
    return [rows, &lse = parameters.problem.lse](int row) {
      row = min(row, rows.count - 1);
      return static_cast<const float*>(lse.data)[lse.offset(rows.origin, rows.head(row), rows.query(row))];
    };
  }

  template <class Shape>
  __device__ __forceinline__ KeyWalk<Shape> walk(const RefineParameters& parameters, const Job& job) const {
    return KeyWalk<Shape>::of(parameters.problem, parameters.blocks, job);
  }
};

}  // namespace
}  // namespace mma

Schedule refining_schedule(Scheduler& scheduler, CudaPath path, const AttentionInputs& inputs) {
  const int rows = mma::variant_of(mma::Pass::kRefinement, path, inputs).tiling().rows();
  return scheduler.add(mma::cut_of(inputs, Side::kQueries, rows));
}

void refine_terms(const Queue& queue, CudaPath path, const AttentionBackwardProblem& problem,
                  const Schedule& schedule, int* findings) {
  mma::launch_refinement<mma::kWideChannels>(queue, path, problem, schedule, mma::GroupedTiles{}, findings);
}

}  // namespace seqkern::cuda
