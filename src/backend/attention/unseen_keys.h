// A key that no query sees may hold anything, and a weight of zero does not remove a NaN. So kernels read it
// as zeros: always if the band hides it, and at least where it holds wild numbers if a mask does.
#pragma once

#include <cstdint>

#include "backend/attention_problem.h"

namespace seqkern {

// A number is wild if it is not finite, or so large that a product with it may not be: 2^65 or more. This
// marks those of a word that holds one number or two, or of a vector of words, by their sign bits.
struct WildBits {
  uint32_t signs;
  uint32_t margins;

  SEQKERN_INLINE explicit WildBits(DType dtype)
      : signs(dtype == DType::kF16 || dtype == DType::kBF16 ? 0x80008000 : 0x80000000),
        margins(dtype == DType::kF16 ? 0x04000400 : signs >> 2) {}

  template <class Words>
  SEQKERN_INLINE Words operator()(Words words) const {
    return ((words & ~signs) + margins) & signs;
  }
};

SEQKERN_INLINE bool mask_shows(const ConstHeadsView& mask, int64_t offset) {
  const auto differs = [&](auto hidden) {
    return static_cast<const decltype(hidden)*>(mask.data)[offset] != hidden;
  };
  switch (mask.dtype) {
    case DType::kBool: return differs(uint8_t{0});
    case DType::kF16: return differs(uint16_t{0xFC00});
    case DType::kBF16: return differs(uint16_t{0xFF80});
    case DType::kF32: return differs(-__builtin_huge_valf());
    default: return differs(-__builtin_huge_val());
  }
}

// Whether both the mask and the distance bias, of which either may be absent, let a query see a key.
SEQKERN_INLINE bool modifiers_show(const AttentionInputs& inputs, const Sequence& sequence, int64_t head,
                                   int64_t query, int64_t key) {
  const ConstHeadsView& mask = inputs.mask;
  const DistanceBias& bias = inputs.distance_bias;
  return (!mask || mask_shows(mask, mask.offset(sequence.index, head, query / inputs.mask_queries,
                                                key / inputs.mask_keys))) &&
         (!bias || mask_shows(bias.table, bias.table.offset(0, head, 0, bias.column(sequence, query, key))));
}

// Whether the mask shows a key to any of these queries, in any head that shares it.
SEQKERN_INLINE bool mask_shows_key(const AttentionInputs& inputs, int64_t item, int64_t kv_head,
                                   Range queries, int64_t key) {
  const ConstHeadsView& mask = inputs.mask;
  const int64_t first_head = kv_head * inputs.group_size();
  const int64_t heads = mask.head_stride == 0 ? 1 : inputs.group_size();
  const int64_t end = mask.token_stride == 0 ? lesser(queries.begin + 1, queries.end) : queries.end;
  for (int64_t head = first_head; head < first_head + heads; ++head) {
    for (int64_t query = queries.begin; query < end; ++query) {
      if (mask_shows(mask, mask.offset(item, head, query, key))) return true;
    }
  }
  return false;
}

}  // namespace seqkern
