// How the C structs that start with `struct_size` grow.
//
// A field is added at the end, with its default in the struct's SEQKERN_*_OPTIONS, or else zero. It must
// start at or past the size that the struct last had in a release, since callers leave anything in the
// padding before that. So after a trailing int32_t comes a field of 8 bytes. Nothing here changes with it.
#pragma once

#include <cstddef>

#include "seqkern/seqkern_c.h"

namespace seqkern::c_api {

// What the fields that a caller's struct lacks are taken to be.
template <class Struct>
inline constexpr Struct kDefaults = {};

#define SEQKERN_DEFAULTS(name, values) \
  template <>                          \
  inline constexpr seqkern_##name kDefaults<seqkern_##name> = values;

SEQKERN_DEFAULTS(cpu_options, SEQKERN_CPU_OPTIONS)
SEQKERN_DEFAULTS(attention_options, SEQKERN_ATTENTION_OPTIONS)
SEQKERN_DEFAULTS(longformer_options, SEQKERN_LONGFORMER_OPTIONS)
SEQKERN_DEFAULTS(softmax_options, SEQKERN_SOFTMAX_OPTIONS)
SEQKERN_DEFAULTS(matmul_options, SEQKERN_MATMUL_OPTIONS)
SEQKERN_DEFAULTS(linear_cross_entropy_options, SEQKERN_LINEAR_CROSS_ENTROPY_OPTIONS)
SEQKERN_DEFAULTS(ctc_loss_options, SEQKERN_CTC_LOSS_OPTIONS)
SEQKERN_DEFAULTS(ctc_align_options, SEQKERN_CTC_ALIGN_OPTIONS)
SEQKERN_DEFAULTS(ctc_greedy_decode_options, SEQKERN_CTC_GREEDY_DECODE_OPTIONS)
SEQKERN_DEFAULTS(ctc_beam_options, SEQKERN_CTC_BEAM_OPTIONS)
SEQKERN_DEFAULTS(ngram_model_options, SEQKERN_NGRAM_MODEL_OPTIONS)

#undef SEQKERN_DEFAULTS

// A struct's size in the first release that had it. One that is not listed has not been released yet.
template <class Struct>
inline constexpr size_t kFirstSize = sizeof(Struct);

#define SEQKERN_FIRST_SIZE(name, bytes) \
  template <>                           \
  inline constexpr size_t kFirstSize<seqkern_##name> = bytes;

SEQKERN_FIRST_SIZE(cpu_options, 40)
SEQKERN_FIRST_SIZE(attention_options, 72)
SEQKERN_FIRST_SIZE(attention_tensors, 80)
SEQKERN_FIRST_SIZE(attention_backward_tensors, 128)
SEQKERN_FIRST_SIZE(merge_attention_tensors, 48)
SEQKERN_FIRST_SIZE(longformer_options, 48)
SEQKERN_FIRST_SIZE(longformer_attention_tensors, 88)
SEQKERN_FIRST_SIZE(longformer_attention_backward_tensors, 152)
SEQKERN_FIRST_SIZE(softmax_options, 88)
SEQKERN_FIRST_SIZE(softmax_tensors, 72)
SEQKERN_FIRST_SIZE(softmax_backward_tensors, 56)
SEQKERN_FIRST_SIZE(matmul_options, 24)
SEQKERN_FIRST_SIZE(matmul_tensors, 40)
SEQKERN_FIRST_SIZE(matmul_backward_tensors, 56)
SEQKERN_FIRST_SIZE(ctc_loss_options, 40)
SEQKERN_FIRST_SIZE(ctc_loss_tensors, 64)
SEQKERN_FIRST_SIZE(ctc_align_options, 24)
SEQKERN_FIRST_SIZE(ctc_align_tensors, 64)
SEQKERN_FIRST_SIZE(ctc_greedy_decode_options, 24)
SEQKERN_FIRST_SIZE(ctc_greedy_decode_tensors, 40)

#undef SEQKERN_FIRST_SIZE

}  // namespace seqkern::c_api
