// From each thread's sums to those of whole rows: over a warp, a block, and a cluster or the workspace. The
// order is fixed, so the bits are too.
#pragma once

#include <cfloat>

#include "cuda/launch.cuh"
#include "cuda/ptx/dependent_launch.cuh"
#include "cuda/softmax/arithmetic.cuh"
#include "cuda/softmax/neighbours.cuh"
#include "cuda/softmax/staging.cuh"

namespace seqkern::cuda::softmax {

// The backward's is a plain sum. The forward's is the sum of 2^(slope * (x - peak)) less the 1 of the peak
// itself, beside which small terms would be lost to the logarithm. No peak is -inf, so no two differ by NaN.
template <class Real>
struct alignas(2 * sizeof(Real)) Summary {
  Real peak;
  Real sum;
};

template <class Real, bool kHasPeak>
struct Merger {
  Real slope = 0;

  __device__ __forceinline__ static Summary<Real> of_nothing() {
    return {static_cast<Real>(sizeof(Real) == 4 ? -FLT_MAX : -DBL_MAX), Real{kHasPeak ? -1 : 0}};
  }

  __device__ __forceinline__ Summary<Real> of_both(const Summary<Real>& a, const Summary<Real>& b) const {
    if constexpr (!kHasPeak) return {a.peak, a.sum + b.sum};
    const Real weight = fast_exp2(-fabs(a.peak - b.peak) * slope);
    const bool first_leads = a.peak >= b.peak;
    return {fmax(a.peak, b.peak),
            fma((first_leads ? b.sum : a.sum) + 1, weight, first_leads ? a.sum : b.sum)};
  }

  // Over the lanes that differ in the bits from `first` up to `end`, both powers of two.
  template <int kCount>
  __device__ __forceinline__ void over_lanes(Summary<Real> (&summaries)[kCount], int first, int end) const {
#pragma unroll 1
    for (int distance = first; distance < end; distance *= 2) {
      for (Summary<Real>& own : summaries) {
        own = of_both(own, {kHasPeak ? __shfl_xor_sync(kAllLanes, own.peak, distance) : 0,
                            __shfl_xor_sync(kAllLanes, own.sum, distance)});
      }
    }
  }

  template <int kUnroll = 2>
  __device__ __forceinline__ Summary<Real> over_list(const Summary<Real>* list, int count, int stride) const {
    Summary<Real> total = of_nothing();
#pragma unroll kUnroll
    for (int i = 0; i < count; ++i) total = of_both(list[i * stride], total);
    return total;
  }
};

template <class F, bool kHasPeak>
class Totals {
  using Real = typename F::Real;

 public:
  Summary<Real> of_row[F::kRows];  // The thread's own at first.

  __device__ __forceinline__ Totals(const Plan& plan, const Share<F>& share, Real slope)
      : plan_(plan), share_(share), merger_{slope} {
    for (Summary<Real>& summary : of_row) summary = merger_.of_nothing();
  }

  // For Phase::kFinish.
  __device__ __forceinline__ void fetch() {
    ptx::await_previous_kernel();
    for (int i = 0; i < F::kRows; ++i) of_row[i] = *in_workspace(entry(i));
  }

  // For the other phases. All threads call it. Under Phase::kSummarise they do not get the totals.
  __device__ __forceinline__ void merge() {
    const gpu::SoftmaxTiling& tiling = plan_.tiling;
    const int first_lane = F::kAcross || tiling.rows_first ? 1 << tiling.row_lane_bits : 1;
    merger_.over_lanes(of_row, first_lane, min(first_lane << tiling.axis_lane_bits, kWarpSize));
    if (plan_.warps_per_row == 1 && plan_.phase == Phase::kWhole) return;

    // A line of the table for each warp of a row, and after them one for each block of a cluster.
    auto* table = reinterpret_cast<Summary<Real>*>(shared_memory() + kTableStart);
    const int rows = F::kRows << tiling.row_lane_bits;
    const int lane_bits = tiling.axis_lane_bits - (__ffs(plan_.warps_per_row) - 1);
    if ((share_.axis_lane & ((1 << lane_bits) - 1)) == 0) {
      for (int i = 0; i < F::kRows; ++i) table[(share_.axis_lane >> lane_bits) * rows + entry(i)] = of_row[i];
    }
    __syncthreads();
#pragma unroll 1
    for (int row = threadIdx.x; row < rows; row += blockDim.x) {
      const Summary<Real> total = merger_.over_list(table + row, plan_.warps_per_row, rows);
      table[row] = total;
      if (plan_.phase == Phase::kSummarise) in_workspace(row)[share_.part] = total;
    }
    if (plan_.phase == Phase::kSummarise) return;
    if (plan_.phase == Phase::kCluster) merge_cluster(table, rows);
    __syncthreads();
    for (int i = 0; i < F::kRows; ++i) of_row[i] = table[entry(i)];
  }

 private:
  __device__ __forceinline__ int entry(int i) const {
    return (i << plan_.tiling.row_lane_bits) + share_.row_lane;
  }

  __device__ __forceinline__ Summary<Real>* in_workspace(int entry) const {
    const int64_t row = (int64_t{share_.tile} * F::kRows << plan_.tiling.row_lane_bits) + entry;
    return static_cast<Summary<Real>*>(plan_.summaries) + row * plan_.tiling.parts;
  }

  // Each block writes to all, so that none has to outlive the others' reads.
  __device__ __forceinline__ void merge_cluster(Summary<Real>* table, int rows) const {
    Summary<Real>* of_blocks = table + plan_.warps_per_row * rows;
    const int blocks = plan_.parts.value();
    inbox().expect(blocks * rows * sizeof(Summary<Real>));
#pragma unroll 1
    for (int row = threadIdx.x; row < rows; row += blockDim.x) {
      const Summary<Real> total = table[row];
#pragma unroll 1
      for (int block = 0; block < blocks; ++block) {
        inbox().send(block, of_blocks + share_.part * rows + row, total);
      }
    }
#pragma unroll 1
    for (int row = threadIdx.x; row < rows; row += blockDim.x) {
      inbox().await();
      table[row] = merger_.over_list(of_blocks + row, blocks, rows);
    }
  }

  const Plan& plan_;
  const Share<F>& share_;
  Merger<Real, kHasPeak> merger_;
};

// A warp for each row of each tile. It leaves the row's total in place of the first part's summary.
template <class Real, bool kHasPeak>
__device__ __forceinline__ void merge_parts(const Plan& plan, Real slope) {
  announce_start(plan);
  ptx::await_previous_kernel();
  const int64_t row = (int64_t{blockIdx.x} * blockDim.x + threadIdx.x) / kWarpSize;
  if (row >= plan.tiling.tiles * plan.tiling.tile_rows()) return;
  const int lane = threadIdx.x % kWarpSize;
  Summary<Real>* parts = static_cast<Summary<Real>*>(plan.summaries) + row * plan.tiling.parts;
  const Merger<Real, kHasPeak> merger{slope};
  const auto count = static_cast<int>(ceil_div(plan.tiling.parts - lane, kWarpSize));
  // Runs are summed from zero, which keeps the rounding error of very long rows small.
  constexpr int kRun = 256;
  Summary<Real> total[] = {merger.of_nothing()};
  for (int first = 0; first < count; first += kRun) {
    const Summary<Real>* run = parts + int64_t{first} * kWarpSize + lane;
    total[0] =
        merger.of_both(merger.template over_list<8>(run, min(count - first, kRun), kWarpSize), total[0]);
  }
  merger.over_lanes(total, 1, kWarpSize);
  if (lane == 0) *parts = total[0];
}

}  // namespace seqkern::cuda::softmax
