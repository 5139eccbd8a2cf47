// The two numbers per query from which the backward rebuilds a row of the softmax and of its gradient.
#pragma once

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <numbers>
#include <span>

#include "backend/attention_problem.h"
#include "backend/workspace.h"
#include "cuda/device.h"

namespace seqkern::cuda::hopper::backward {

// Rows are padded to whole tiles. A row that is padding or sees nothing has an lse of +inf and a delta of 0,
// which give it weights and gradients of 0. An lse too coarse to use is +inf too.
struct RowStatistics {
  static constexpr int kRowPadding = 64;

  float* lse;    // In units of log 2.
  float* delta;  // sum(dout * out) - dlse.
  int64_t heads;
  int64_t padded_rows;

  static RowStatistics take(WorkspaceCarver& workspace, const AttentionInputs& inputs) {
    const int64_t padded_rows = round_up(inputs.q_len, kRowPadding);
    const auto take_one = [&] { return workspace.take<float>(inputs.batch * inputs.q_heads, padded_rows); };
    return {take_one(), take_one(), inputs.q_heads, padded_rows};
  }

  SEQKERN_INLINE static float usable_lse(float natural) {
    // Beyond it rounding moves a score by more than 1, and a recomputed weight could overflow.
    constexpr float kLargest = 0x1p24F;
    return fabsf(natural) > kLargest ? INFINITY : natural * std::numbers::log2e_v<float>;
  }

  SEQKERN_INLINE int64_t index(int64_t item, int64_t head, int64_t query) const {
    return (item * heads + head) * padded_rows + query;
  }
};

// For f16 or bf16 rows of out and dout that start on 16 bytes and have a multiple of 8 adjacent channels. The
// same kernel clears `zeros`, whole pieces of a workspace, since a pass that both reads and writes is faster
// than two.
void compute_row_statistics(const Queue& queue, const AttentionBackwardProblem& problem,
                            const RowStatistics& statistics, std::span<std::byte> zeros);

}  // namespace seqkern::cuda::hopper::backward
