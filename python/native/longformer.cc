#include "seqkern/longformer.h"

#include "attention_like.h"
#include "operators.h"
#include "values.h"

namespace seqkern::python {
namespace {

struct Longformer {
  using Tensors = LongformerTensors;
  using BackwardTensors = LongformerBackwardTensors;
  static constexpr const char* kName = "longformer_attention";
  static constexpr const char* kBackwardName = "longformer_attention_backward";
  static constexpr auto kForward = longformer_attention;
  static constexpr auto kBackward = longformer_attention_backward;
  enum Field {
    kGlobalQ,
    kGlobalK,
    kGlobalV,
    kMask,
    kIsGlobal,
    kWindow,
    kCompact,
    kScale,
    kDropout,
    kBackend,
    kFields
  };

  template <class AnyTensors>
  static LongformerOptions read(Call& call, Fields fields, AnyTensors& tensors) {
    LongformerOptions options{.window = to_integer({call.check(), "window", fields[kWindow]}),
                              .compact_global_q = fields.is_true(kCompact),
                              .dropout = call.dropout(fields[kDropout])};
    if (!fields[kScale].is_none()) options.scale = to_real({call.check(), "scale", fields[kScale]});
    tensors.is_global = call.small_table("is_global", fields[kIsGlobal]);
    tensors.mask = call.small_table("mask", fields[kMask]);
    tensors.global_q = call.optional_input("global_q", fields[kGlobalQ]);
    tensors.global_k = call.optional_input("global_k", fields[kGlobalK]);
    tensors.global_v = call.optional_input("global_v", fields[kGlobalV]);
    return options;
  }

  static std::array<Gradient, 6> gradients(BackwardTensors& tensors) {
    return {{{tensors.dq, tensors.q},
             {tensors.dk, tensors.k},
             {tensors.dv, tensors.v},
             {tensors.dglobal_q, tensors.global_q.value_or(tensors.q)},
             {tensors.dglobal_k, tensors.global_k.value_or(tensors.k)},
             {tensors.dglobal_v, tensors.global_v.value_or(tensors.v)}}};
  }
};

}  // namespace

void bind_longformer(nb::module_& module) { bind_attention_like<Longformer>(module); }

}  // namespace seqkern::python
