#include "cuda/longformer/narrow/global_keys.h"

#include "cuda/attention/dot_product.cuh"
#include "cuda/attention/hopper/narrow/products.cuh"
#include "cuda/attention/hopper/shapes.h"
#include "cuda/lanes.cuh"
#include "cuda/longformer/narrow/block.cuh"
#include "cuda/longformer/narrow/score_gradients.cuh"
#include "cuda/longformer/narrow/splits.h"

namespace seqkern::cuda::hopper::narrow {
namespace {

static_assert(kTileRows == backward::kStepQueries && kTileRows == backward::RowStatistics::kRowPadding);

constexpr int kStages = 2;
constexpr int kBlocksPerMultiprocessor = 4;  // In all, which is whole waves.

struct Arguments {
  ptx::TensorMap streamed[3];  // dout, out and q.
  backward::Arguments main;
  int splits;
};

template <class T, int kColumns>
struct Storage {
  Tile<T, kColumns> k;
  Tile<T, kColumns> v;
  Tile<T, kTileRows> weights;
  Tile<T, kTileRows> dscores;
  typename Stream<T, kColumns, 3, kStages>::Storage stream;
};

// What a tile needs from global memory besides its rows. It is read a tile ahead.
struct RowInputs {
  uint64_t special;
  float lse[2];
  float dlse[2];

  __device__ __forceinline__ RowInputs(const backward::Arguments& main, const Block& block, int token)
      : special(block.bits(main.tokens.special(block.item), token)) {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const auto read = [&](const ConstHeadsView& view) {
        return *static_cast<const float*>(
            view.at(block.item, block.head, min(token + tile_row(row), block.end - 1)));
      };
      lse[row] = read(main.problem.lse);
      dlse[row] = main.problem.dlse ? read(main.problem.dlse) : 0;
    }
  }
};

// The terms of the thread's two rows. They are also written, for the main kernel.
template <class T, int kColumns>
__device__ __forceinline__ void find_terms(mma::QueryTerms (&terms)[2], const RowInputs& inputs,
                                           const Tile<T, kColumns>& dout, const Tile<T, kColumns>& out,
                                           const backward::RowStatistics& statistics, int64_t first_index) {
  float sums[2] = {};
#pragma unroll
  for (int channel = 0; channel < kColumns; channel += 16) {
    uint32_t left[4];
    uint32_t right[4];
    dout.read_block(warp_row(), channel, left);
    out.read_block(warp_row(), channel, right);
#pragma unroll
    for (int i = 0; i < 4; ++i) sums[i % 2] += dot<T>(left[i], right[i]);
  }
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    const float delta = sum_over_lanes(sums[row], 4) - inputs.dlse[row];
    const bool is_empty = (inputs.special >> tile_row(row) & 1) != 0 || inputs.lse[row] == -INFINITY;
    terms[row] = is_empty ? mma::QueryTerms{INFINITY, 0}
                          : mma::QueryTerms{statistics.usable_lse(inputs.lse[row]), delta};
    if (threadIdx.x % 4 != row) continue;
    statistics.lse[first_index + tile_row(row)] = terms[row].lse;
    statistics.delta[first_index + tile_row(row)] = terms[row].delta;
  }
}

__device__ __forceinline__ uint32_t draw_dropout(const AttentionInputs& inputs, const Block& block,
                                                 int token) {
  return kept_values(inputs, block.globals, [&](const DropoutRule& rule, int first) {
    uint32_t kept = 0;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint64_t row = inputs.dropout_index(block.item, block.head, token + tile_row(row_of(i)));
      kept |= kept_of_one(rule, row, block.position(first + first_column() + column_of(i))) << i;
    }
    return kept;
  });
}

// The sums have the keys in the main kernel's order, in which these few lie in the upper halves of the
// strips.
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
      float* fragment = sums.fragment(sums.strip_of(block.item, block.head, row), column_of(i));
      atomicAdd(reinterpret_cast<float2*>(fragment + 4 * holder),
                {values[i] * factor, values[i + 1] * factor});
    }
  }
}

template <class T, int kColumns>
__global__ void __launch_bounds__(kThreads, kColumns == 64 ? 2 : 1)
    global_keys_kernel(const __grid_constant__ Arguments arguments) {
  const backward::Arguments& main = arguments.main;
  const AttentionBackwardProblem& problem = main.problem;
  auto& shared = shared_storage<Storage<T, kColumns>>();
  // Backwards, so that what the main kernel reads first is still in L2.
  const Block block(gridDim.x - 1 - blockIdx.x, arguments.splits, problem, main.tokens);
  Stream<T, kColumns, 3, kStages> stream(shared.stream, arguments.streamed, block.globals > 0 ? 3 : 2, block);
  RowInputs next(main, block, block.begin);
  block.gather(shared.k, problem.k, problem.head_dim);
  block.gather(shared.v, problem.v, problem.value_dim);
  publish_tiles();

  ScoreGradients<T> gradients(problem, main.product_factor, block.globals);
  float dk[kColumns / 2] = {};
  float dv[kColumns / 2] = {};
  for (int token = block.begin; token < block.end; token += block.step) {
    const RowInputs inputs = next;
    next = RowInputs(main, block, token + block.step);
    const uint32_t kept = draw_dropout(problem, block, token);
    const auto& [dout, out, q] = stream.wait();
    Values products;
    Values dweights;
    start_dot_products(products, q, shared.k);
    start_dot_products(dweights, dout, shared.v);
    mma::QueryTerms terms[2];
    find_terms(terms, inputs, dout, out, main.statistics,
               main.statistics.index(block.item, block.head, token));
    finish_products(products, dweights);

    gradients.compute(products, dweights, inputs.special, kept, [&](int i) { return terms[row_of(i)]; });
    write_factors(shared.weights, gradients.weights);
    write_factors(shared.dscores, gradients.dscores);
    publish_tiles();
    start_transposed_sum(dk, shared.dscores, q);
    start_transposed_sum(dv, shared.weights, dout);

    const GradientSums& sums = main.dq.sums;
#pragma unroll
    for (int first = 0; first < kColumns; first += kPanelChannels) {
      Values dq;
      start_weighted_sum(dq, gradients.dscores, shared.k, first);
      finish_products(dq, dk, dv, gradients.dscores);
      if (first == 0) stream.advance();
      auto* fragments = reinterpret_cast<float4*>(
          sums.fragment(sums.strip_of(block.item, block.head, token + warp_row()), first));
#pragma unroll
      for (int i = 0; i < kValues; i += 4) {
        if (first + column_of(i) < sums.channels)
          fragments[i / 4 * kWarpSize + threadIdx.x % kWarpSize] = {dq[i], dq[i + 1], dq[i + 2], dq[i + 3]};
      }
    }
  }
  const float valid = validity(problem, {.valid = true});
  add_to_sums(dk, main.scale * valid, main.dk.sums, block);
  add_to_sums(dv, kept_scale(problem) * valid, main.dv.sums, block);
}

}  // namespace

void differentiate_global_keys(const Queue& queue, const backward::Arguments& main) {
  const AttentionBackwardProblem& problem = main.problem;
  const Arguments arguments{
      {main.dout, ptx::make_tensor_map(problem.out, query_shape(problem, problem.value_dim), kTileRows),
       main.q},
      main,
      splits_for(problem, queue.device, kBlocksPerMultiprocessor)};
  with_tile_type(problem, [&]<class T, int kColumns>(T, std::integral_constant<int, kColumns>) {
    launch(queue, global_keys_kernel<T, kColumns>, grid_for<Storage<T, kColumns>>(problem, arguments.splits),
           arguments);
  });
}

}  // namespace seqkern::cuda::hopper::narrow
