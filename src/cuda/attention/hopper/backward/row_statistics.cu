#include "cuda/attention/hopper/backward/row_statistics.h"

#include <cmath>

#include "cuda/attention/dot_product.cuh"
#include "cuda/lanes.cuh"

namespace seqkern::cuda::hopper::backward {
namespace {

constexpr int kThreads = 256;
constexpr int kLanesPerRow = 8;
constexpr int kRowsPerPass = kThreads / kLanesPerRow;
constexpr int kPasses = RowStatistics::kRowPadding / kRowsPerPass;
constexpr int kVectorChannels = 8;
// Where there is much to clear and few rows, more blocks than the rows need keep the memory busy.
constexpr int64_t kMostZerosPerBlock = 16 * kThreads;

struct Arguments {
  ConstHeadsView dout;
  ConstHeadsView out;
  ConstHeadsView lse;
  ConstHeadsView dlse;
  int64_t rows;
  int channels;
  RowStatistics statistics;
  uint32_t tiles_per_head;
  uint32_t tiles;
  uint4* zeros;
  int64_t zero_count;
  int64_t zeros_per_block;
};

template <class T>
__global__ void __launch_bounds__(kThreads)
    row_statistics_kernel(const __grid_constant__ Arguments arguments) {
  // Backwards, so that what the next kernel reads first is still in L2.
  const uint32_t tile = gridDim.x - 1 - blockIdx.x;
  const int64_t zeros_end = lesser((tile + 1) * arguments.zeros_per_block, arguments.zero_count);
  for (int64_t i = tile * arguments.zeros_per_block + threadIdx.x; i < zeros_end; i += kThreads) {
    arguments.zeros[i] = {};
  }
  if (tile >= arguments.tiles) return;

  const RowStatistics& statistics = arguments.statistics;
  const uint32_t slice = tile / arguments.tiles_per_head;
  const uint32_t item = slice / static_cast<uint32_t>(statistics.heads);
  const uint32_t head = slice % static_cast<uint32_t>(statistics.heads);
  const int64_t first_row =
      int64_t{tile % arguments.tiles_per_head} * RowStatistics::kRowPadding + threadIdx.x / kLanesPerRow;
  const int lane = threadIdx.x % kLanesPerRow;

  float sums[kPasses] = {};
#pragma unroll 2
  for (int channel = lane * kVectorChannels; channel < arguments.channels;
       channel += kLanesPerRow * kVectorChannels) {
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const int64_t row = lesser(first_row + pass * kRowsPerPass, arguments.rows - 1);
      sums[pass] += dot<T>(__ldg(static_cast<const uint4*>(arguments.dout.at(item, head, row, channel))),
                           __ldcs(static_cast<const uint4*>(arguments.out.at(item, head, row, channel))));
    }
  }

  // Lane i finishes the row of pass i.
  float sum = 0;
#pragma unroll
  for (int pass = 0; pass < kPasses; ++pass) {
    sums[pass] = sum_over_lanes(sums[pass], kLanesPerRow);
    if (lane == pass) sum = sums[pass];
  }
  if (lane >= kPasses) return;
  const int64_t row = first_row + lane * kRowsPerPass;
  const auto read = [&](const ConstHeadsView& view) {
    return *static_cast<const float*>(view.at(item, head, row));
  };
  const float lse = row < arguments.rows ? read(arguments.lse) : -INFINITY;
  const bool is_empty = lse == -INFINITY;
  const int64_t index = statistics.index(item, head, row);
  statistics.lse[index] = RowStatistics::usable_lse(lse);
  statistics.delta[index] = is_empty ? 0 : sum - (arguments.dlse ? read(arguments.dlse) : 0);
}

}  // namespace

void compute_row_statistics(const Queue& queue, const AttentionBackwardProblem& problem,
                            const RowStatistics& statistics, std::span<std::byte> zeros) {
  const int64_t tiles_per_head = statistics.padded_rows / RowStatistics::kRowPadding;
  const int64_t tiles = problem.batch * problem.q_heads * tiles_per_head;
  const auto zero_count = static_cast<int64_t>(zeros.size() / sizeof(uint4));
  const int64_t blocks = greater(tiles, ceil_div(zero_count, kMostZerosPerBlock));
  const Arguments arguments{.dout = problem.dout,
                            .out = problem.out,
                            .lse = problem.lse,
                            .dlse = problem.dlse,
                            .rows = problem.q_len,
                            .channels = static_cast<int>(problem.value_dim),
                            .statistics = statistics,
                            .tiles_per_head = static_cast<uint32_t>(tiles_per_head),
                            .tiles = static_cast<uint32_t>(tiles),
                            .zeros = reinterpret_cast<uint4*>(zeros.data()),
                            .zero_count = zero_count,
                            .zeros_per_block = round_up(ceil_div(zero_count, blocks), kWarpSize)};
  const auto kernel =
      problem.dtype == DType::kF16 ? row_statistics_kernel<Float16> : row_statistics_kernel<BFloat16>;
  launch(queue, kernel, {blocks, kThreads}, arguments);
}

}  // namespace seqkern::cuda::hopper::backward
