// Attention as back ends receive it: checked, with defaults filled in. These structs are trivially copyable,
// so a CUDA kernel can take them as parameters.
//
// batch, q_heads, q_len and k_len are at least 1; head_dim and value_dim may be 0. When a kernel is chosen,
// an address tells only whether a tensor is present and how it is aligned.
#pragma once

#include <cstdint>
#include <span>

#include "backend/attention/distance_bias.h"
#include "backend/attention/key_store.h"
#include "backend/attention/sequence.h"
#include "core/inline.h"
#include "core/views.h"
#include "seqkern/dropout.h"

namespace seqkern {

// What the forward and the backward share.
struct AttentionInputs {
  DType dtype;
  int64_t batch;     // Packed, the number of sequences.
  int64_t kv_batch;  // batch, or 1 when all items share their keys and values
  int64_t q_heads;
  int64_t kv_heads;
  int64_t q_len;  // No sequence is longer than these two. Packed, they are the tokens of all together.
  int64_t k_len;
  int64_t head_dim;
  int64_t value_dim;

  ConstHeadsView q;
  ConstHeadsView k;  // Of `dtype`, or in a forward of 8 bits, as v is then.
  ConstHeadsView v;
  ConstHeadsView mask;  // Boolean, of `dtype`, or f32.

  double scale;  // Finite, of any sign; 1 where channel_scale is present.
  VectorView channel_scale;
  double softcap;  // 0 for none.
  KeyVisibility visibility;
  bool has_dropout;
  Dropout dropout;

  // A back end may look through a mask first. It then leaves a bit for each item, key head and key here, in
  // whole words for each head, which is set if the key must be read as zeros (attention/unseen_keys.h).
  const uint32_t* spoiled_keys = nullptr;

  Packing packing = {};  // Never with a mask.
  KeyStore store = {};   // Has pages only in a forward with kv_lengths. kv_batch is then batch.
  bool batch_invariant = false;

  // The queries and keys that an element of a boolean mask stands for. Each is below its length, or 1.
  int64_t mask_queries = 1;
  int64_t mask_keys = 1;
  RowScales k_scale = {};
  RowScales v_scale = {};
  DistanceBias distance_bias = {};
  VectorView sinks = {};  // For each query head. The rows outside all packed sequences have none.

  const uint8_t* mask_tiles = nullptr;  // What CUDA has found in the mask (cuda/attention/mask_tiles.h).

  SEQKERN_INLINE bool has_8_bit_keys() const { return k.element_size == 1; }
  SEQKERN_INLINE bool has_mask_blocks() const { return mask_queries != 1 || mask_keys != 1; }

  SEQKERN_INLINE int64_t group_size() const { return q_heads / kv_heads; }
  SEQKERN_INLINE KeyPattern pattern(int64_t item) const { return visibility.pattern(item, q_len, k_len); }

  SEQKERN_INLINE int64_t sequences() const { return packing ? batch + Packing::kMargins : batch; }

  SEQKERN_INLINE Sequence sequence(int64_t index) const {
    if (packing) return packing.sequence(index, batch, visibility, q_len, k_len);
    return {pattern(index), index, index, index, q_len, k_len, index * q_len};
  }

  SEQKERN_INLINE int64_t total_queries() const { return packing ? q_len : batch * q_len; }

  // The dropout index of a query's weight for key 0. Add the key, modulo 2^64.
  SEQKERN_INLINE uint64_t dropout_index(int64_t item, int64_t head, int64_t query) const {
    return ((static_cast<uint64_t>(item * q_heads + head) << 22) + static_cast<uint64_t>(query)) << 22;
  }
};

struct AttentionProblem : AttentionInputs {
  HeadsView out;  // Of `dtype`, or f32.
  HeadsView lse;  // May be absent, as may the next.
  HeadsView out_remainder = {};

  // Whether 16-bit inputs are to give more than 16 bits: an f32 out, or a remainder to add to out. That
  // result is divided by the sum of the weights as they were rounded for the product with the values, so that
  // a mean of the values passes through it unchanged.
  SEQKERN_INLINE bool wants_exact_out() const { return out_remainder || out.dtype != dtype; }
};

struct AttentionBackwardProblem : AttentionInputs {
  ConstHeadsView dout;
  ConstHeadsView out;
  ConstHeadsView lse;
  ConstHeadsView dlse;  // May be absent, as may each gradient.
  HeadsView dq;
  HeadsView dk;
  HeadsView dv;
  HeadsView dmask;  // Summed over each dimension whose stride is 0.
  bool deterministic;
  ConstHeadsView out_remainder = {};  // May be absent.
  HeadsView ddistance_bias = {};      // As the table. Summed over the heads if its head stride is 0.
  HeadsView dsinks = {};              // Has only heads.

  // The back end leaves its refined rows here: (B, Hq, Tq) of the QueryTerms of attention/query_terms.h.
  void* refined_terms = nullptr;
  float* sink_gradients = nullptr;  // In the same shape, CUDA's share of each row in dsinks.
};

struct MergeAttentionProblem {
  int64_t batch;
  int64_t heads;
  int64_t q_len;
  int64_t value_dim;
  // At least one. A part whose lse is -inf is left out, whatever it holds.
  std::span<const ConstTensor> outs;
  std::span<const ConstTensor> lses;
  HeadsView out;
  HeadsView lse;
};

}  // namespace seqkern
