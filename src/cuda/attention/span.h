// A Sequence as CUDA kernels hold it, and the places of its rows in arrays of the workspace.
#pragma once

#include <cstdint>

#include "backend/attention_problem.h"

namespace seqkern::cuda {

// A KeyPattern in half the registers.
struct Band {
  int first_shift = 0;
  int last_shift = 0;
  int key_count = 0;
  bool valid = true;

  SEQKERN_INLINE KeyPattern pattern() const { return {first_shift, last_shift, key_count, valid}; }
};

struct Span : Band {
  int index = 0;  // -1 for the tokens before the first packed sequence, so that it rises with the origins.
  int q_origin = 0;
  int k_origin = 0;
  int q_len = 0;
  int k_len = 0;

  SEQKERN_INLINE static Span of(const Sequence& sequence) {
    const auto narrow = [](int64_t value) { return static_cast<int>(value); };
    return {{narrow(sequence.first_shift), narrow(sequence.last_shift), narrow(sequence.key_count),
             sequence.valid},
            narrow(sequence.index),
            narrow(sequence.q_origin),
            narrow(sequence.k_origin),
            narrow(sequence.q_len),
            narrow(sequence.k_len)};
  }

  SEQKERN_INLINE static Span of_item(const AttentionInputs& dense, int item) {
    return of({dense.pattern(item), item, item, item, dense.q_len, dense.k_len, 0});
  }
};

// The first dimension of the tensors.
inline int64_t stored_items(const AttentionInputs& inputs) { return inputs.packing ? 1 : inputs.batch; }

// The host plans for sequences of the mean length.
inline int64_t typical_queries(const AttentionInputs& inputs) {
  return ceil_div(inputs.total_queries(), inputs.batch);
}

inline int64_t typical_keys(const AttentionInputs& inputs) {
  return inputs.packing.kv_starts ? ceil_div(inputs.k_len, inputs.batch) : inputs.k_len;
}

// A guess, for speed alone, that each packed sequence has as many keys as queries.
inline bool attends_to_itself(const AttentionInputs& inputs) {
  return inputs.packing.kv_starts && inputs.k_len == inputs.q_len;
}

SEQKERN_INLINE bool items_share_keys(const AttentionInputs& inputs) {
  return inputs.kv_batch == 1 && !inputs.packing;
}

// A query's place in a row-major array that is shaped like lse.
SEQKERN_INLINE int64_t row_index(const AttentionInputs& inputs, int origin, int head, int query) {
  return origin * (inputs.packing ? 1 : inputs.q_heads * inputs.q_len) + head * inputs.q_len + query;
}

// Numbers the runs of kRows rows in all heads, such that no two sequences share a run. A packed sequence
// needs no sum over those before it: one spare run for each is enough to keep them apart.
template <uint32_t kRows>
struct RowRuns {
  uint32_t per_head = 0;
  uint32_t per_item = 0;  // 0 where all items share their rows.
  bool is_packed = false;
  int64_t count = 0;  // It must fit 32 bits.

  static RowRuns of(const AttentionInputs& inputs, int64_t items, int64_t heads, int64_t tokens) {
    const bool is_packed = static_cast<bool>(inputs.packing);
    const int64_t runs = ceil_div(tokens, kRows) + (is_packed ? inputs.sequences() : 0);
    return {static_cast<uint32_t>(runs), static_cast<uint32_t>(items > 1 ? heads * runs : 0), is_packed,
            (is_packed ? 1 : items) * heads * runs};
  }

  // That of row 0 in head 0.
  SEQKERN_INLINE uint32_t first(int index, uint32_t origin) const {
    return is_packed ? index + 1 + origin / kRows : index * per_item;
  }

  SEQKERN_INLINE uint32_t at(uint32_t first_run, uint32_t head, uint32_t row) const {
    return first_run + head * per_head + row / kRows;
  }
};

}  // namespace seqkern::cuda
