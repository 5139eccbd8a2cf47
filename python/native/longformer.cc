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
  using Given = Fields<"LONGFORMER">;

  template <class AnyTensors>
  static LongformerOptions read(Call& call, Given fields, AnyTensors& tensors) {
    LongformerOptions options{.window = to_integer({call.check(), "window", fields["window"_field]}),
                              .compact_global_q = fields.is_true("compact_global_q"_field),
                              .dropout = call.dropout(fields["dropout"_field])};
    if (!fields["scale"_field].is_none())
      options.scale = to_real({call.check(), "scale", fields["scale"_field]});
    tensors.is_global = call.small_table("is_global", fields["is_global"_field]);
    tensors.mask = call.small_table("mask", fields["mask"_field]);
    tensors.global_q = call.optional_input("global_q", fields["global_q"_field]);
    tensors.global_k = call.optional_input("global_k", fields["global_k"_field]);
    tensors.global_v = call.optional_input("global_v", fields["global_v"_field]);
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
