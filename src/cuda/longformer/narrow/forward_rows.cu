// The forward of the global rows.
#include "cuda/attention/hopper/narrow/attender.cuh"
#include "cuda/attention/hopper/narrow/slots.cuh"
#include "cuda/attention/hopper/windows.h"
#include "cuda/attention/kept_weights.cuh"
#include "cuda/longformer/narrow/block.cuh"
#include "cuda/longformer/narrow/global_rows.h"
#include "cuda/ptx/dependent_launch.cuh"

namespace seqkern::cuda::hopper::narrow {
namespace {

constexpr int kStages = 2;

struct Arguments {
  ptx::TensorMap streamed[2];  // k and v.
  AttentionInputs inputs;
  ScoreRule score_rule;
  bool wants_exact_out;
  GlobalRows rows;
};

template <class T, int kColumns>
struct Storage {
  Tile<T, kColumns> q;
  typename Stream<T, kColumns, 2, kStages>::Storage stream;
};

__device__ __forceinline__ void drop(Values& weights, forward::RoundedSums& rounded,
                                     const AttentionInputs& inputs, const Block& block, int token) {
  if (!inputs.has_dropout) return;
  const WeightDropout rule(inputs.dropout);
  if (!rule.active()) return;
  const auto index = [&](int row) {
    return inputs.dropout_index(block.item, block.head, block.position(tile_row(row))) + token;
  };
  const uint32_t kept = kept_of_strip<kTileRows>(rule, index);
  rounded.drop_all_but(&kept, weights);
}

template <class T, int kColumns>
__device__ __forceinline__ void attend(const Arguments& arguments, const Block& block) {
  const AttentionInputs& inputs = arguments.inputs;
  auto& shared = shared_storage<Storage<T, kColumns>>();
  Stream<T, kColumns, 2, kStages> stream(shared.stream, arguments.streamed, 2, block);
  const uint32_t* padding_bits = arguments.rows.tokens.padding(block.item);
  uint64_t next_padding = block.bits(padding_bits, block.begin);
  block.gather(shared.q, inputs.q, inputs.head_dim, arguments.rows.compact_q);
  publish_tiles();

  Attender attender(shared.q, block.globals, arguments.score_rule, arguments.wants_exact_out);
  for (int token = block.begin; token < block.end; token += block.step) {
    const uint64_t padding = next_padding;
    next_padding = block.bits(padding_bits, token + block.step);
    const auto hide = [&](Values& scores) { hide_columns(scores, padding); };
    auto& [k, v] = stream.wait();
    if (padding == ~uint64_t{0}) {
      stream.advance();
      continue;
    }
    clear_rows(padding, v);
    attender.add(
        k, v, [](Values&) {}, hide,
        [&](Values& weights, forward::RoundedSums& rounded) {
          drop(weights, rounded, inputs, block, token);
        });
    stream.advance();
  }

  const mma::SplitResults& slots = arguments.rows.slots;
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    const auto totals = attender.totals(row, validity(inputs));
    if (tile_row(row) >= block.globals) continue;
    write_slot(attender.sums, row, kept_scale(inputs), slots, block.slot(tile_row(row)));
    if (first_column() == 0) slots.rows[block.slot(tile_row(row))] = totals;
  }
}

template <class T, int kColumns>
__global__ void __launch_bounds__(kThreads, kColumns == 64 ? 4 : 2)
    forward_rows_kernel(const __grid_constant__ Arguments arguments) {
  ptx::let_next_kernel_start();
  const Block block(blockIdx.x, arguments.rows.slots.count, arguments.inputs, arguments.rows.tokens,
                    arguments.rows.slots.count * kTileRows);
  if (block.globals > 0) attend<T, kColumns>(arguments, block);
  if (blockIdx.x == gridDim.x - 1) ptx::await_previous_kernel();
}

}  // namespace

void launch_global_rows(const Queue& queue, const AttentionProblem& global, const GlobalRows& rows) {
  const ptx::HeadsShape shape = key_shape(global, global.head_dim);
  const Arguments arguments{
      {ptx::make_tensor_map(global.k, shape, kTileRows), ptx::make_tensor_map(global.v, shape, kTileRows)},
      global,
      score_rule_of(global),
      global.wants_exact_out(),
      rows};
  with_tile_type(global, [&]<class T, int kColumns>(T, std::integral_constant<int, kColumns>) {
    const Grid grid = grid_for<Storage<T, kColumns>>(global, rows.slots.count, rows.is_early);
    launch(queue, forward_rows_kernel<T, kColumns>, grid, arguments);
  });
}

}  // namespace seqkern::cuda::hopper::narrow
