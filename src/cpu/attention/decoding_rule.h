// Which sequences take the decoding kernel: the same ones when they are packed as when they are alone.
#pragma once

#include "backend/attention_problem.h"

namespace seqkern::cpu {

inline constexpr int64_t kDecodeRows = 15;

// The numbers of queries that it serves.
SEQKERN_HOST_INLINE Range decoded_lengths(const AttentionInputs& inputs) {
  return {0, inputs.has_dropout ? 0 : kDecodeRows / inputs.group_size() + 1};
}

SEQKERN_HOST_INLINE bool suits_decode(const AttentionInputs& inputs) {
  return lesser(inputs.q_len + 1, inputs.packing.served.end) <= decoded_lengths(inputs).end;
}

}  // namespace seqkern::cpu
