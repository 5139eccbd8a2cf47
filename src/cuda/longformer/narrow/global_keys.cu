#include "cuda/longformer/narrow/global_keys.h"

#include "cuda/attention/hopper/backward/row_statistics.cuh"
#include "cuda/attention/hopper/narrow/products.cuh"
#include "cuda/attention/hopper/windows.h"
#include "cuda/attention/wild_rows.cuh"
#include "cuda/longformer/gathered_tile.h"
#include "cuda/longformer/narrow/block.cuh"
#include "cuda/longformer/narrow/score_gradients.cuh"
#include "cuda/longformer/narrow/splits.h"

namespace seqkern::cuda::hopper::narrow {
namespace {

static_assert(kTileRows == backward::kStepQueries && kTileRows == backward::StepStatistics::kRows);

constexpr int kStages = 2;
constexpr int kBlocksPerMultiprocessor = 4;  // In all, which is whole waves.

struct Arguments {
  ptx::TensorMap streamed[4];  // q, dout, and if it `streams_out` that and its remainder.
  backward::LongformerArguments main;
  int splits;
  bool streams_out;
  bool has_terms_in_pieces;
};

template <class T, int kColumns>
struct Storage {
  Tile<T, kColumns> k;
  Tile<T, kColumns> v;
  Tile<T, kTileRows> weights;
  Tile<T, kTileRows> dscores;
  typename Stream<T, kColumns, 4, kStages>::Storage stream;
};

// What a tile needs from global memory besides its rows. It is read a tile ahead.
struct RowInputs {
  uint64_t special;
  RowLse lse;  // Of the thread's first row if it is even, and else of its second.

  __device__ __forceinline__ RowInputs(const backward::LongformerArguments& main, const Block& block,
                                       int token)
      : special(block.bits(main.tokens.special(block.item), token)),
        lse(main.problem, block.item, block.head, min(token + tile_row(threadIdx.x % 2), block.end - 1)) {}
};

// Out of line, since it is long and seldom needed.
__device__ __noinline__ float unstreamed_product(const Arguments& arguments, int item, int head, int query) {
  return dout_dot_out<4>(arguments.main.problem, arguments.has_terms_in_pieces, item, head, query);
}

// The terms of the thread's two rows. They are also written, for the main kernel.
template <class T, int kColumns>
__device__ __forceinline__ void find_terms(Terms (&terms)[2], const Arguments& arguments, const Block& block,
                                           int token, const RowInputs& inputs,
                                           const Tile<T, kColumns> (&tiles)[4]) {
  const backward::LongformerArguments& main = arguments.main;
  float sums[2] = {};
  if (arguments.streams_out) {
#pragma unroll
    for (int channel = 0; channel < kColumns; channel += 16) {
      uint32_t pairs[3][4];
#pragma unroll
      for (int tensor = 0; tensor < 3; ++tensor)
        tiles[1 + tensor].read_block(warp_row(), channel, pairs[tensor]);
#pragma unroll
      for (int i = 0; i < 4; ++i) sums[i % 2] += dot<T>(pairs[0][i], pairs[1][i], pairs[2][i]);
    }
  }
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    sums[row] = arguments.streams_out ? sum_over_lanes(sums[row], 4)
                                      : unstreamed_product(arguments, block.item, block.head,
                                                           min(token + tile_row(row), block.end - 1));
  }
  // Of a row's four lanes, the even ones take the first and the odd ones the second.
  const bool is_second = threadIdx.x % 2 != 0;
  const int query = token + tile_row(is_second);
  const RowLse lse = inputs.special >> tile_row(is_second) & 1 ? RowLse{} : inputs.lse;
  const Terms own = terms_of(main.problem, main.score_rule.late, block.item, block.head, query, lse,
                             is_second ? sums[1] : sums[0]);
  if (threadIdx.x % 4 < 2)
    write_statistics(main.workspace.statistics, main.problem, block.item, block.item, block.head, query,
                     lse.value, own);
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    const auto of_row = [&](float value) { return __shfl_sync(kAllLanes, value, row, 4); };
    terms[row] = {of_row(own.log_sum), of_row(own.delta), of_row(own.shift)};
  }
}

// Whether the row with the thread's number is wild.
template <class T, int kColumns>
__device__ __forceinline__ bool has_wild_row(const ptx::SwizzledTile<T, kTileRows, kColumns>& tile) {
  const WildBits wild_bits(std::is_same_v<T, Float16> ? DType::kF16 : DType::kBF16);
  uint32_t wild = 0;
#pragma unroll 4
  for (int column = 0; column < kColumns; column += sizeof(uint4) / sizeof(T))
    wild |= bits_of_piece(wild_bits,
                          *reinterpret_cast<const uint4*>(tile.bytes + tile.offset(threadIdx.x, column)));
  return wild != 0;
}

__device__ __forceinline__ uint32_t draw_dropout(const AttentionInputs& inputs, const Block& block,
                                                 int token) {
  return kept_values(inputs, [&](const WeightDropout& rule) {
    uint32_t kept = 0;
#pragma unroll 2
    for (int i = 0; i < 4 * ceil_div(block.globals, 8); ++i) {
      const uint64_t row = inputs.dropout_index(block.item, block.head, token + tile_row(row_of(i)));
      kept |= kept_of_one(rule, row, block.position(first_column() + column_of(i))) << i;
    }
    return kept;
  });
}

// The sums have the keys in the main kernel's order, which puts these few in the strips' upper halves.
template <int kCount>
__device__ __forceinline__ void add_to_sums(const float (&values)[kCount], float factor,
                                            const GradientSums& sums, const Block& block) {
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    if (!sums || tile_row(r) >= block.globals) return;
    const int row = GatheredTile::row_of(tile_row(r));
    const int holder = row % GradientSums::kStripRows * 4 + threadIdx.x % 4;
#pragma unroll
    for (int i = 2 * r; i < kCount; i += 4) {
      if (column_of(i) >= sums.channels) break;
      float* fragment = sums.fragment(sums.strip_of(block.item, block.item, block.head, row), column_of(i));
      atomicAdd(reinterpret_cast<float2*>(fragment + 4 * holder),
                {values[i] * factor, values[i + 1] * factor});
    }
  }
}

template <class T, int kColumns>
__global__ void __launch_bounds__(kThreads, kColumns == 64 ? 2 : 1)
    global_keys_kernel(const __grid_constant__ Arguments arguments) {
  const backward::LongformerArguments& main = arguments.main;
  const AttentionBackwardProblem& problem = main.problem;
  auto& shared = shared_storage<Storage<T, kColumns>>();
  // Backwards, so that what the main kernel reads first is still in L2.
  const Block block(gridDim.x - 1 - blockIdx.x, arguments.splits, problem, main.tokens);
  Stream<T, kColumns, 4, kStages> stream(shared.stream, arguments.streamed, arguments.streams_out ? 4 : 2,
                                         block);
  RowInputs next(main, block, block.begin);
  block.gather(shared.k, problem.k, problem.head_dim);
  block.gather(shared.v, problem.v, problem.value_dim);
  publish_tiles();

  ScoreGradients<T> gradients(problem, main.score_rule, block.globals);
  float dk[kColumns / 2] = {};
  float dv[kColumns / 2] = {};
  for (int token = block.begin; token < block.end; token += block.step) {
    const RowInputs inputs = next;
    next = RowInputs(main, block, token + block.step);
    const uint32_t kept = draw_dropout(problem, block, token);
    auto& tiles = stream.wait();
    auto& q = tiles[0];
    auto& dout = tiles[1];
    if (threadIdx.x < kTileRows && (inputs.special >> threadIdx.x & 1) != 0 &&
        (has_wild_row(q) || has_wild_row(dout)))
      report(main.workspace.statistics, mma::kHasWildEmptyRows);
    clear_rows(inputs.special, q, dout);
    Values products;
    Values dweights;
    start_dot_products(products, q, shared.k);
    start_dot_products(dweights, dout, shared.v);
    Terms terms[2];
    find_terms(terms, arguments, block, token, inputs, tiles);
    finish_products(products, dweights);

    gradients.compute(products, dweights, inputs.special, kept, [&](int i) { return terms[row_of(i)]; });
    write_factors(shared.weights, gradients.weights);
    write_factors(shared.dscores, gradients.dscores);
    publish_tiles();
    start_transposed_sum(dk, shared.dscores, q);
    start_transposed_sum(dv, shared.weights, dout);

    const GradientSums& sums = main.workspace.dq.sums;
#pragma unroll
    for (int first = 0; first < kColumns; first += kPanelChannels) {
      Values dq;
      start_weighted_sum(dq, gradients.dscores, shared.k, first);
      finish_products(dq, dk, dv, gradients.dscores);
      if (first == 0) stream.advance();
      auto* fragments = reinterpret_cast<float4*>(
          sums.fragment(sums.strip_of(block.item, block.item, block.head, token + warp_row()), first));
#pragma unroll
      for (int i = 0; i < kValues; i += 4) {
        if (first + column_of(i) < sums.channels && token + warp_row() < block.end)
          fragments[i / 4 * kWarpSize + threadIdx.x % kWarpSize] = {dq[i], dq[i + 1], dq[i + 2], dq[i + 3]};
      }
    }
  }
  const float valid = validity(problem);
  add_to_sums(dk, main.scale * valid, main.workspace.dk.sums, block);
  add_to_sums(dv, kept_scale(problem) * valid, main.workspace.dv.sums, block);
}

}  // namespace

void differentiate_global_keys(const Queue& queue, const backward::LongformerArguments& main) {
  const AttentionBackwardProblem& problem = main.problem;
  const ptx::HeadsShape shape = query_shape(problem, problem.value_dim);
  const bool streams_out = problem.out_remainder && ptx::tma_can_address(problem.out, shape) &&
                           ptx::tma_can_address(problem.out_remainder, shape);
  const auto map_of = [&](const ConstHeadsView& view) {
    return streams_out ? ptx::make_tensor_map(view, shape, kTileRows) : ptx::TensorMap{};
  };
  const Arguments arguments{{main.q, main.dout, map_of(problem.out), map_of(problem.out_remainder)},
                            main,
                            splits_for(problem, queue.device, kBlocksPerMultiprocessor),
                            streams_out,
                            has_terms_in_pieces(problem)};
  with_tile_type(problem, [&]<class T, int kColumns>(T, std::integral_constant<int, kColumns>) {
    launch(queue, global_keys_kernel<T, kColumns>, grid_for<Storage<T, kColumns>>(problem, arguments.splits),
           arguments);
  });
}

}  // namespace seqkern::cuda::hopper::narrow
