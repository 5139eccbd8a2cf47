// The rows of a head that a tile must hold as zeros, because they may hold anything and no score uses them.
#pragma once

#include <cstddef>
#include <cstdint>

#include "cuda/attention/span.h"
#include "cuda/device.h"

namespace seqkern::cuda {

struct Gaps {
  uint32_t first_present = 0;
  const uint32_t* bits = nullptr;  // Token t is bit t % 32 of word first_word + t / 32.
  uint32_t first_word = 0;

  // Whether a token is no gap. One that is not `inside` the tensor is, and may be any number.
  SEQKERN_INLINE bool spare(uint32_t token, bool inside) const {
    const uint32_t word = inside && bits ? bits[first_word + token / 32] : 0;
    return inside & (token >= first_present) & ((word >> token % 32 & 1) == 0);
  }
};

// The bits come in runs of this many keys. Those of a run past a sequence's key_count are not written.
inline constexpr int kGapRunKeys = 128;

// So few queries are bound by reading the keys, and gain from every key that they need not read: all that
// they do not see are gaps. More queries would lose by clearing tiles that do no harm.
SEQKERN_INLINE bool has_exact_gaps(const AttentionInputs& inputs) {
  constexpr int64_t kFewRows = 32;
  return inputs.q_heads * inputs.q_len <= kFewRows * inputs.kv_heads;
}

SEQKERN_INLINE bool do_heads_see_alike(const AttentionInputs& inputs) {
  return inputs.mask.head_stride == 0 && inputs.distance_bias.table.head_stride == 0;
}

// 1 where all key heads share their bits.
SEQKERN_INLINE int gap_heads(const AttentionInputs& inputs) {
  return has_exact_gaps(inputs) && do_heads_see_alike(inputs) ? 1 : static_cast<int>(inputs.kv_heads);
}

// Those of a head. Packed keys have a spare run for each sequence, as in RowRuns.
SEQKERN_INLINE int spoiled_words(const AttentionInputs& inputs) {
  const int runs = static_cast<int>(inputs.k_len + kGapRunKeys - 1) / kGapRunKeys;
  return (runs + (inputs.packing.kv_starts ? static_cast<int>(inputs.batch) : 0)) * (kGapRunKeys / 32);
}

// Those below the pattern's key_count, from which on no key is present. Not for packed keys with a bias.
SEQKERN_INLINE Gaps key_gaps(const AttentionInputs& inputs, int item, int kv_head, int first_shift) {
  const uint32_t heads = gap_heads(inputs);
  const uint32_t matrix = item * heads + (heads > 1 ? kv_head : 0);
  return {static_cast<uint32_t>(greater(first_shift, 0)), inputs.spoiled_keys,
          matrix * spoiled_words(inputs)};
}

// The same for any sequence.
SEQKERN_INLINE Gaps key_gaps(const AttentionInputs& inputs, const Span& sequence, int kv_head) {
  const bool is_packed = static_cast<bool>(inputs.packing.kv_starts);
  Gaps gaps = key_gaps(inputs, is_packed ? 0 : sequence.index, kv_head, sequence.first_shift);
  if (is_packed) gaps.first_word += (sequence.index + sequence.k_origin / kGapRunKeys) * (kGapRunKeys / 32);
  return gaps;
}

size_t spoiled_keys_size(const AttentionInputs& inputs);

// Looks through the mask and the distance bias, if there are any, and points `inputs` at what it finds. With
// the tiles of mask_tiles.h it reads no key that they settle.
void find_spoiled_keys(const Queue& queue, AttentionInputs& inputs, std::byte* workspace);

}  // namespace seqkern::cuda
