// The rows of a head that a tile must hold as zeros, because they may hold anything and no score uses them.
#pragma once

#include <cstddef>
#include <cstdint>

#include "backend/attention_problem.h"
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

SEQKERN_INLINE int spoiled_words(const AttentionInputs& inputs) {
  return static_cast<int>(inputs.k_len + 31) / 32;
}

// Those below the pattern's key_count, from which on no key is present.
SEQKERN_INLINE Gaps key_gaps(const AttentionInputs& inputs, int item, int kv_head, int first_shift) {
  const uint32_t matrix = item * static_cast<uint32_t>(inputs.kv_heads) + kv_head;
  return {static_cast<uint32_t>(greater(first_shift, 0)), inputs.spoiled_keys,
          matrix * spoiled_words(inputs)};
}

size_t spoiled_keys_size(const AttentionInputs& inputs);

// Looks through the mask, if there is one, and points `inputs` at what it finds.
void find_spoiled_keys(const Queue& queue, AttentionInputs& inputs, std::byte* workspace);

}  // namespace seqkern::cuda
