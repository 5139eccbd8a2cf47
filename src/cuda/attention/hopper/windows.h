// Attention's tensors as the copy engine sees them.
//
// It reads zeros past a tensor's last token, and writes nothing there. A packed sequence needs the same at
// its own end, where the next one begins. So a packed tensor of T tokens is described as T overlapping
// windows of T tokens, of which window w ends with token w. A sequence uses the one that ends where it does.
#pragma once

#include <numeric>

#include "cuda/attention/span.h"
#include "cuda/ptx/tensor_map.h"

namespace seqkern::cuda::hopper {

// The coordinates of a sequence's token t are `batch` and `shift` + t.
struct Window {
  int batch;
  int shift;

  SEQKERN_INLINE static Window of_queries(const AttentionInputs& inputs, const Span& sequence) {
    return inputs.packing ? ending(sequence.q_origin, sequence.q_len, inputs.q_len)
                          : Window{sequence.q_origin, 0};
  }

  SEQKERN_INLINE static Window of_keys(const AttentionInputs& inputs, const Span& sequence) {
    return inputs.packing.kv_starts ? ending(sequence.k_origin, sequence.key_count, inputs.k_len)
                                    : Window{sequence.k_origin, 0};
  }

 private:
  SEQKERN_INLINE static Window ending(int origin, int length, int64_t tokens) {
    return {origin + length - 1, static_cast<int>(tokens) - length};
  }
};

// The first window starts this many tokens before the tensor.
inline int64_t overhang(const VectorView& starts, int64_t tokens) { return starts ? tokens - 1 : 0; }

inline ptx::HeadsShape query_shape(const AttentionInputs& inputs, int64_t channels) {
  return {inputs.packing ? inputs.q_len : inputs.batch, inputs.q_heads, inputs.q_len, channels};
}

inline ptx::HeadsShape key_shape(const AttentionInputs& inputs, int64_t channels) {
  const KeyStore& store = inputs.store;
  if (store.is_paged()) return {store.pool_pages, inputs.kv_heads, store.page_size, channels};
  return {inputs.packing ? inputs.k_len : inputs.kv_batch, inputs.kv_heads, inputs.k_len, channels};
}

// The keys of a box, which must lie within a page. A tile's are a multiple of 64.
inline int box_keys_of(const KeyStore& store, int tile_keys) {
  return store.is_paged() ? static_cast<int>(std::gcd(store.page_size, 64)) : tile_keys;
}

// With smaller boxes, the copy engine falls behind threads that copy for themselves.
inline bool has_large_boxes(const KeyStore& store) { return box_keys_of(store, 64) >= 8; }

inline ptx::TensorMap query_map(const AttentionInputs& inputs, const ConstHeadsView& view, int64_t channels,
                                int box_tokens) {
  return ptx::make_tensor_map(view, query_shape(inputs, channels), box_tokens,
                              overhang(inputs.packing.q_starts, inputs.q_len));
}

inline ptx::TensorMap key_map(const AttentionInputs& inputs, const ConstHeadsView& view, int64_t channels,
                              int box_tokens) {
  return ptx::make_tensor_map(view, key_shape(inputs, channels), box_tokens,
                              overhang(inputs.packing.kv_starts, inputs.k_len));
}

}  // namespace seqkern::cuda::hopper
