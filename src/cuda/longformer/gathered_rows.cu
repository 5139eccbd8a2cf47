#include "cuda/attention/mma/operands.h"
#include "cuda/attention/mma/splits.cuh"
#include "cuda/attention/query_terms.cuh"
#include "cuda/attention/round_strip.cuh"
#include "cuda/launch_following.cuh"
#include "cuda/longformer/gathered_rows.h"
#include "cuda/longformer/gathered_tile.h"

namespace seqkern::cuda::longformer {
namespace {

constexpr int kThreads = 256;

// The first two kernels give a head enough blocks for this many rows, and loop if there are more.
constexpr int kUsualRows = 32;

// Some blocks for each head of each item.
struct HeadBlocks {
  unsigned count;
  unsigned heads;

  __device__ unsigned own() const { return blockIdx.x % count; }
  __device__ unsigned matrix() const { return blockIdx.x / count; }
  __device__ int head() const { return matrix() % heads; }
  __device__ int item() const { return matrix() / heads; }
};

template <class Kernel, class... Arguments>
void launch_per_head(const Queue& queue, Kernel kernel, const AttentionInputs& inputs, int64_t blocks,
                     const Arguments&... arguments) {
  blocks = lesser(blocks, kMaxBlocks / (inputs.batch * inputs.q_heads));
  launch_following(queue, kernel, {inputs.batch * inputs.q_heads * blocks, kThreads},
                   HeadBlocks{static_cast<unsigned>(blocks), static_cast<unsigned>(inputs.q_heads)},
                   arguments...);
}

__global__ void __launch_bounds__(kThreads)
    merge_kernel(HeadBlocks blocks, TokenPass pass, const __grid_constant__ GatheredMerge merge,
                 ScoreRule score_rule, int lanes, int channels) {
  ptx::follow_previous_kernel();
  const int item = blocks.item();
  const int rows = pass.row_count(item);
  const int count = split_count(merge.splits.count, rows, merge.tile_rows);
  if (count == 1 && merge.lone_blocks_write_rows) return;
  const int pieces = merge.splits.width / mma::MergedRow::kChannels;
  const unsigned first_slot = blocks.matrix() * merge.splits.count * merge.tile_rows;
  for (int first = blocks.own() * kThreads; first < rows * pieces * lanes; first += blocks.count * kThreads) {
    const int piece = (first + threadIdx.x) / lanes;
    const int row = piece / pieces;
    const int token = merge.is_compact || row >= rows ? row : pass.index.positions(item)[row];
    const mma::MergedRow merged(merge.splits, first_slot + row * count, row < rows ? count : 0,
                                piece % pieces * mma::MergedRow::kChannels, lanes, score_rule);
    merged.write(merge.to, item, blocks.head(), token, channels);
  }
}

constexpr int kQueriesPerBlock = kThreads / kLanesPerQuery;

__global__ void __launch_bounds__(kThreads)
    terms_kernel(HeadBlocks blocks, TokenIndex index,
                 const __grid_constant__ AttentionBackwardProblem problem, float late, bool in_pieces,
                 Terms* terms) {
  ptx::follow_previous_kernel();
  const int rows = index.global_count(blocks.item());
  for (int first = blocks.own() * kQueriesPerBlock; first < rows; first += blocks.count * kQueriesPerBlock) {
    const int row = min(first + static_cast<int>(threadIdx.x) / kLanesPerQuery, rows - 1);
    write_query_terms(problem, late, in_pieces, terms, blocks.item(), blocks.head(),
                      index.positions(blocks.item())[row]);
  }
}

// A head has a block for dk and one for dv.
template <class T>
__global__ void __launch_bounds__(kThreads)
    round_kernel(HeadBlocks blocks, TokenIndex index, GradientSums dk_sums, GradientSums dv_sums,
                 HeadsView dk, HeadsView dv) {
  static_assert(kThreads == GatheredTile::kWarps * kWarpSize);
  ptx::follow_previous_kernel();
  const GradientSums sums = blocks.own() == 0 ? dk_sums : dv_sums;
  if (!sums) return;
  const int item = blocks.item();
  const int first_row = threadIdx.x / kWarpSize * GatheredTile::kWarpRows;
  round_strip<T>(sums, sums.strip_of(item, item, blocks.head(), first_row), 1, blocks.own() == 0 ? dk : dv,
                 item, blocks.head(), [&](int row) {
                   const int key = GatheredTile::key_in(first_row + row);
                   return key < index.global_count(item) ? index.positions(item)[key] : -1;
                 });
}

constexpr int kLanesPerClearedRow = 8;
constexpr int kClearedRowsPerPass = kThreads / kLanesPerClearedRow;

__global__ void __launch_bounds__(kThreads)
    clear_kernel(HeadBlocks blocks, TokenIndex index,
                 const __grid_constant__ AttentionBackwardProblem problem, int rows, bool in_pieces) {
  ptx::follow_previous_kernel();
  const HeadsView& dq = problem.dq;
  const float value = 0 * validity(problem, index.is_valid(blocks.item()));
  const int lane = threadIdx.x % kLanesPerClearedRow;
  for (int row = blocks.own() * kClearedRowsPerPass + threadIdx.x / kLanesPerClearedRow; row < rows;
       row += blocks.count * kClearedRowsPerPass) {
    if (in_pieces && value == 0) {
      auto* pieces = static_cast<uint4*>(dq.at(blocks.item(), blocks.head(), row));
      for (int piece = lane; piece < problem.head_dim * dq.element_size / 16; piece += kLanesPerClearedRow)
        pieces[piece] = {};
    } else {
      for (int channel = lane; channel < problem.head_dim; channel += kLanesPerClearedRow)
        store(dq, dq.offset(blocks.item(), blocks.head(), row, channel), value);
    }
  }
}

}  // namespace

void merge_gathered_rows(const Queue& queue, const AttentionInputs& inputs, const TokenPass& pass,
                         const GatheredMerge& merge) {
  if ((merge.splits.count == 1 && merge.lone_blocks_write_rows) || (!merge.to.plain && !merge.to.exact))
    return;
  const int lanes = mma::MergedRow::lanes_for(merge.splits.count);
  const int64_t threads = int64_t{kUsualRows} * (merge.splits.width / mma::MergedRow::kChannels) * lanes;
  launch_per_head(queue, merge_kernel, inputs, ceil_div(threads, kThreads), pass, merge,
                  score_rule_of(inputs), lanes, static_cast<int>(inputs.head_dim));
}

void launch_global_terms(const Queue& queue, const AttentionBackwardProblem& problem, const TokenIndex& index,
                         Terms* terms) {
  launch_per_head(queue, terms_kernel, problem, kUsualRows / kQueriesPerBlock, index, problem,
                  score_rule_of(problem).late, has_terms_in_pieces(problem), terms);
}

void round_gathered_gradients(const Queue& queue, const AttentionBackwardProblem& problem,
                              const TokenIndex& index, const GradientSums& dk, const GradientSums& dv) {
  launch_per_head(queue, problem.dtype == DType::kF16 ? round_kernel<Float16> : round_kernel<BFloat16>,
                  problem, 2, index, dk, dv, problem.dk, problem.dv);
}

void clear_query_gradient(const Queue& queue, const AttentionBackwardProblem& problem,
                          const TokenIndex& index, int64_t rows) {
  constexpr int kPasses = 8;
  launch_per_head(queue, clear_kernel, problem, ceil_div(rows, kPasses * kClearedRowsPerPass), index, problem,
                  static_cast<int>(rows), has_whole_pieces(problem.dq, problem.head_dim));
}

}  // namespace seqkern::cuda::longformer
