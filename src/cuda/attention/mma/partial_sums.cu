#include "cuda/attention/mma/partial_sums.h"
#include "cuda/element.cuh"
#include "cuda/launch.cuh"

namespace seqkern::cuda::mma {
namespace {

constexpr int kWarps = 8;

// A lane takes an element, and the warps share its copies.
__global__ void __launch_bounds__(kWarps* kWarpSize) total_kernel(PartialSums sums, HeadsView to) {
  __shared__ float of_warps[kWarps][kWarpSize];
  const int warp = threadIdx.x / kWarpSize;
  const int lane = threadIdx.x % kWarpSize;
  const int64_t element = int64_t{blockIdx.x} * kWarpSize + lane;
  float total = 0;
  if (element < sums.elements()) {
#pragma unroll 4
    for (int64_t copy = warp; copy < sums.count; copy += kWarps)
      total += sums.data[copy * sums.elements() + element];
  }
  of_warps[warp][lane] = total;
  __syncthreads();
  if (warp != 0 || element >= sums.elements()) return;
  for (int other = 1; other < kWarps; ++other) total += of_warps[other][lane];
  const int64_t row = element / sums.sizes[3];
  const int64_t matrix = row / sums.sizes[2];
  store(
      to,
      to.offset(matrix / sums.sizes[1], matrix % sums.sizes[1], row % sums.sizes[2], element % sums.sizes[3]),
      total);
}

}  // namespace

void PartialSums::write_total(const Queue& queue, const HeadsView& to) const {
  launch(queue, total_kernel, {ceil_div(elements(), kWarpSize), kWarps * kWarpSize}, *this, to);
}

}  // namespace seqkern::cuda::mma
