#include "backend/workspace.h"
#include "cuda/attention/merge.h"
#include "cuda/attention/scores.cuh"
#include "cuda/lanes.cuh"
#include "gpu/as_const.h"

namespace seqkern::cuda {
namespace {

constexpr int kWarps = 8;

// A lane to a part. More parts take more launches, each of which has the result so far as its first part.
struct Parts {
  ConstHeadsView outs[kWarpSize];
  ConstHeadsView lses[kWarpSize];
  int count;
};

struct Rows {
  int64_t count;
  int64_t heads;
  int64_t q_len;
  int64_t value_dim;
};

// A warp to a row.
__global__ void __launch_bounds__(kWarps* kWarpSize)
    merge_kernel(const __grid_constant__ Parts parts, Rows rows, HeadsView out, HeadsView lse) {
  constexpr int kInFlight = 4;
  const int lane = threadIdx.x % kWarpSize;
  const int64_t step = int64_t{gridDim.x} * kWarps;
  for (int64_t row = int64_t{blockIdx.x} * kWarps + threadIdx.x / kWarpSize; row < rows.count; row += step) {
    const int64_t query = row % rows.q_len;
    const int64_t head = row / rows.q_len % rows.heads;
    const int64_t item = row / rows.q_len / rows.heads;
    const float own =
        lane < parts.count ? *static_cast<const float*>(parts.lses[lane].at(item, head, query)) : -INFINITY;
    const float maximum = maximum_over_lanes(own, kWarpSize);
    const float weight = expf(own - row_shift(maximum));
    const float sum = sum_over_lanes(weight, kWarpSize);
    const float share = weight * row_normaliser(sum);
    const unsigned present = __ballot_sync(kAllLanes, own != -INFINITY);

    for (int64_t first = 0; first < rows.value_dim; first += kInFlight * kWarpSize) {
      float merged[kInFlight] = {};
      for (int part = 0; part < parts.count; ++part) {
        if ((present >> part & 1) == 0) continue;
        const float factor = __shfl_sync(kAllLanes, share, part);
        const ConstHeadsView& from = parts.outs[part];
#pragma unroll
        for (int index = 0; index < kInFlight; ++index) {
          const int64_t channel = first + index * kWarpSize + lane;
          if (channel < rows.value_dim)
            merged[index] += factor * load(from, from.offset(item, head, query, channel));
        }
      }
#pragma unroll
      for (int index = 0; index < kInFlight; ++index) {
        const int64_t channel = first + index * kWarpSize + lane;
        if (channel < rows.value_dim) store(out, out.offset(item, head, query, channel), merged[index]);
      }
    }
    if (lane == 0) *static_cast<float*>(lse.at(item, head, query)) = maximum + logf(sum);
  }
}

// Where the result so far waits between launches, in f32 so that it is rounded only once.
HeadsView take_carry(const MergeAttentionProblem& problem, WorkspaceCarver& carver) {
  if (problem.outs.size() <= kWarpSize) return {};
  const int64_t head_size = problem.q_len * problem.value_dim;
  return {carver.take<float>(problem.batch * problem.heads, head_size),
          DType::kF32,
          sizeof(float),
          problem.heads * head_size,
          head_size,
          problem.value_dim,
          1};
}

void launch_merge(const Queue& queue, const MergeAttentionProblem& problem, std::byte* workspace) {
  const Rows rows{problem.batch * problem.heads * problem.q_len, problem.heads, problem.q_len,
                  problem.value_dim};
  WorkspaceCarver carver(workspace);
  const HeadsView carry = take_carry(problem, carver);
  Parts parts{};
  for (size_t next = 0; next < problem.outs.size();) {
    for (; next < problem.outs.size() && parts.count < kWarpSize; ++next, ++parts.count) {
      parts.outs[parts.count] = heads_view(problem.outs[next]);
      parts.lses[parts.count] = heads_view(problem.lses[next]);
    }
    launch(queue, merge_kernel, {ceil_div(rows.count, kWarps), kWarps * kWarpSize}, parts, rows,
           next < problem.outs.size() ? carry : problem.out, problem.lse);
    parts = {{gpu::as_const(carry)}, {gpu::as_const(problem.lse)}, 1};
  }
}

}  // namespace

Kernel<MergeAttentionProblem> plain_merge_attention(const MergeAttentionProblem& problem) {
  WorkspaceCarver sizes;
  take_carry(problem, sizes);
  return offer<MergeAttentionProblem, launch_merge>("plain", sizes.size());
}

}  // namespace seqkern::cuda
