// The backward of the global rows, with all three gradients from one pass over the keys and values.
#include "cuda/attention/hopper/narrow/products.cuh"
#include "cuda/attention/hopper/narrow/slots.cuh"
#include "cuda/attention/hopper/windows.h"
#include "cuda/longformer/narrow/block.cuh"
#include "cuda/longformer/narrow/global_rows.h"
#include "cuda/longformer/narrow/score_gradients.cuh"
#include "cuda/ptx/dependent_launch.cuh"
#include "gpu/as_const.h"

namespace seqkern::cuda::hopper::narrow {
namespace {

constexpr int kStages = 2;

struct Arguments {
  ptx::TensorMap streamed[2];  // k and v.
  ptx::TensorMap dk;
  ptx::TensorMap dv;
  AttentionBackwardProblem problem;
  ScoreRule score_rule;
  bool has_terms_in_pieces;
  GlobalRows rows;
};

template <class T>
using Outgoing = ptx::SwizzledTile<T, kWarpRows, kPanelChannels>;

template <class T, int kColumns>
struct Storage {
  Tile<T, kColumns> q;
  Tile<T, kColumns> dout;
  Tile<T, kTileRows> dscores;
  Outgoing<T> outgoing[kThreads / kWarpSize][2];
  typename Stream<T, kColumns, 2, kStages>::Storage stream;
  Terms terms[kTileRows];
};

__device__ __forceinline__ void find_terms(Terms* terms, const Arguments& arguments, const Block& block) {
#pragma unroll 1
  for (int first = 0; first < block.globals; first += kThreads / kLanesPerQuery) {
    const int row = first + threadIdx.x / kLanesPerQuery;
    const Terms own = terms_of(arguments.problem, arguments.score_rule.late, arguments.has_terms_in_pieces,
                               block.item, block.head, block.position(row));
    if (threadIdx.x % kLanesPerQuery == 0) terms[row] = own;
  }
}

__device__ __forceinline__ uint32_t draw_dropout(const AttentionInputs& inputs, const Block& block,
                                                 int token) {
  return kept_values(inputs, [&](const WeightDropout& rule) {
    return kept_of_transposed_strip<kTileRows>(rule, [&](int column) {
      return inputs.dropout_index(block.item, block.head, block.position(column)) + token + warp_row();
    });
  });
}

// Sends a warp's rows off through a buffer that it uses every other time.
template <class T>
__device__ __forceinline__ void send(const Values& values, float factor, Outgoing<T>& buffer,
                                     const ptx::TensorMap& map, ptx::BoxOrigin to, bool is_wanted,
                                     bool adds) {
  ptx::bulk_wait_read<1>();
  __syncwarp();
#pragma unroll
  for (int first = 0; first < kValues; first += 8) {
    uint32_t pairs[4];
#pragma unroll
    for (int j = 0; j < 8; j += 2)
      pairs[j / 2] = pack<T>(values[first + j] * factor, values[first + j + 1] * factor);
    buffer.write_block(0, column_of(first), pairs);
  }
  ptx::fence_async_shared();
  __syncwarp();
  if (threadIdx.x % kWarpSize != 0) return;
  if (is_wanted) adds ? ptx::tma_add(map, to, buffer.address()) : buffer.store(map, to);
  ptx::bulk_commit();
}

template <class T, int kColumns>
__device__ __forceinline__ void differentiate(const Arguments& arguments, const Block& block) {
  const AttentionBackwardProblem& problem = arguments.problem;
  const GlobalRows& rows = arguments.rows;
  auto& shared = shared_storage<Storage<T, kColumns>>();
  // Without global tokens no score is visible, whatever the tiles hold.
  Stream<T, kColumns, 2, kStages> stream(shared.stream, arguments.streamed, block.globals > 0 ? 2 : 0, block);
  const uint32_t* padding_bits = rows.tokens.padding(block.item);
  uint64_t next_padding = block.bits(padding_bits, block.begin);
  block.gather(shared.q, problem.q, problem.head_dim, rows.compact_q);
  block.gather(shared.dout, problem.dout, problem.value_dim);
  find_terms(shared.terms, arguments, block);
  publish_tiles();

  const auto scale = static_cast<float>(problem.scale);
  const float valid = validity(problem, rows.tokens.is_valid(block.item));
  const float dv_factor = kept_scale(problem) * valid;
  ScoreGradients<T> gradients(problem, arguments.score_rule, block.globals);
  auto& outgoing = shared.outgoing[warp_row() / kWarpRows];
  float dq[kColumns / 2] = {};
  for (int token = block.begin; token < block.end; token += block.step) {
    const uint64_t padding = next_padding;
    next_padding = block.bits(padding_bits, token + block.step);
    const uint32_t kept = draw_dropout(problem, block, token);
    auto& [k, v] = stream.wait();
    clear_rows(padding, k);
    Values products;
    Values dweights;
    start_dot_products(products, k, shared.q);
    start_dot_products(dweights, v, shared.dout);
    finish_products(products, dweights);

    gradients.compute(products, dweights, padding, kept,
                      [&](int i) { return shared.terms[first_column() + column_of(i)]; });
    write_factors(shared.dscores, gradients.dscores);
    publish_tiles();
    start_transposed_sum(dq, shared.dscores, k);
#pragma unroll
    for (int first = 0; first < kColumns; first += kPanelChannels) {
      Values dk;
      Values dv;
      start_weighted_sum(dk, gradients.dscores, shared.q, first);
      start_weighted_sum(dv, gradients.weights, shared.dout, first);
      finish_products(dq, dk, dv, gradients.dscores, gradients.weights);
      if (first == 0) stream.advance();
      const ptx::BoxOrigin to{block.item, block.head, token + warp_row(), first};
      send<T>(dk, scale * valid, outgoing[0], arguments.dk, to, static_cast<bool>(problem.dk), rows.adds_dk);
      send<T>(dv, dv_factor, outgoing[1], arguments.dv, to, static_cast<bool>(problem.dv), rows.adds_dv);
    }
  }
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    if (tile_row(row) < block.globals)
      write_slot(dq, row, scale * valid, rows.slots, block.slot(tile_row(row)));
  }
  ptx::bulk_wait_read();
}

template <class T, int kColumns>
__global__ void __launch_bounds__(kThreads, kColumns == 64 ? 3 : 1)
    backward_rows_kernel(const __grid_constant__ Arguments arguments) {
  const GlobalRows& rows = arguments.rows;
  const Block block(blockIdx.x, rows.slots.count, arguments.problem, rows.tokens);
  const bool adds_zeros = block.globals == 0 && rows.adds_dk && rows.adds_dv;
  if (!block.has_many && !adds_zeros) differentiate<T, kColumns>(arguments, block);
  if (blockIdx.x == gridDim.x - 1) ptx::await_previous_kernel();
}

}  // namespace

void launch_global_rows(const Queue& queue, const AttentionBackwardProblem& global, const GlobalRows& rows) {
  const auto map_of = [&](const ConstHeadsView& view, int box_tokens) {
    return view ? ptx::make_tensor_map(view, key_shape(global, global.head_dim), box_tokens)
                : ptx::TensorMap{};
  };
  const Arguments arguments{{map_of(global.k, kTileRows), map_of(global.v, kTileRows)},
                            map_of(gpu::as_const(global.dk), kWarpRows),
                            map_of(gpu::as_const(global.dv), kWarpRows),
                            global,
                            score_rule_of(global),
                            has_terms_in_pieces(global),
                            rows};
  with_tile_type(global, [&]<class T, int kColumns>(T, std::integral_constant<int, kColumns>) {
    const Grid grid = grid_for<Storage<T, kColumns>>(global, rows.slots.count, rows.is_early);
    launch(queue, backward_rows_kernel<T, kColumns>, grid, arguments);
  });
}

}  // namespace seqkern::cuda::hopper::narrow
