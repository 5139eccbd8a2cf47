#include "seqkern/attention.h"

#include "attention_like.h"
#include "operators.h"
#include "ops/attention.h"
#include "values.h"

namespace seqkern::python {
namespace {

Window to_window(const Checker& check, nb::handle window) {
  if (!is_list(window)) {
    const std::optional<int64_t> both = to_optional_integer({check, "window", window});
    return {both, both};
  }
  const nb::tuple sides(window);
  check.value(sides.size() == 2, "window has ", sides.size(), " sides, expected (left, right) or one number");
  return {to_optional_integer({check, "window's left side", sides[0]}),
          to_optional_integer({check, "window's right side", sides[1]})};
}

// An array of rank 0 stands for `size` equal values.
std::optional<ConstTensor> repeated(std::optional<ConstTensor> vector, int64_t size) {
  if (!vector || vector->rank() > 0) return vector;
  return ConstTensor(vector->data, {vector->dtype, {size}, {0}, vector->device});
}

struct Attention {
  using Tensors = AttentionTensors;
  using BackwardTensors = AttentionBackwardTensors;
  static constexpr const char* kName = "attention";
  static constexpr const char* kBackwardName = "attention_backward";
  static constexpr auto kForward = attention;
  static constexpr auto kBackward = attention_backward;
  using Given = Fields<"ATTENTION">;

  // A layout's sizes beyond its rank are 0.
  template <class AnyTensors>
  static AttentionOptions read(Call& call, Given fields, AnyTensors& tensors) {
    const Checker& check = call.check();
    AttentionOptions options{.causal = fields.is_true("causal"_field),
                             .window = to_window(check, fields["window"_field]),
                             .dropout = call.dropout(fields["dropout"_field]),
                             .batch_invariant = fields.is_true("batch_invariant"_field)};
    if (!fields["softcap"_field].is_none())
      options.softcap = to_real({check, "softcap", fields["softcap"_field]});
    if (is_vector(fields["scale"_field])) {
      tensors.scale =
          repeated(call.small_input("scale", fields["scale"_field], DType::kF64), tensors.q.size(3));
    } else if (!fields["scale"_field].is_none()) {
      options.scale = to_real({check, "scale", fields["scale"_field]});
    }
    tensors.q_starts = call.small_input("q_starts", fields["q_starts"_field], DType::kI64);
    tensors.kv_starts = call.small_input("kv_starts", fields["kv_starts"_field], DType::kI64);
    if (is_vector(fields["q_offset"_field])) {
      const int64_t sequences = std::max<int64_t>(sequence_count(tensors), 0);
      tensors.q_offset =
          repeated(call.small_input("q_offset", fields["q_offset"_field], DType::kI64), sequences);
    } else if (nb::isinstance<nb::str>(fields["q_offset"_field])) {
      const std::string word = to_text({check, "q_offset", fields["q_offset"_field]});
      check.value(word == "last", "q_offset is '", word,
                  "', expected 'last', a number or one per batch item");
      options.q_offset_last = true;
    } else {
      options.q_offset = to_optional_integer({check, "q_offset", fields["q_offset"_field]});
    }
    tensors.mask = call.optional_input("mask", fields["mask"_field]);
    tensors.kv_lengths = call.small_input("kv_lengths", fields["kv_lengths"_field], DType::kI64);
    if constexpr (requires { tensors.pages; }) {
      tensors.pages = call.small_table("pages", fields["pages"_field]);
    } else {
      check.value(fields["pages"_field].is_none(),
                  "pages is given, expected none: paged keys have no backward");
    }
    return options;
  }

  static std::array<Gradient, 4> gradients(BackwardTensors& tensors) {
    return {{{tensors.dq, tensors.q},
             {tensors.dk, tensors.k},
             {tensors.dv, tensors.v},
             {tensors.dmask, tensors.mask.value_or(ConstTensor{})}}};
  }
};

nb::tuple merge(const nb::tuple& out_parts, const nb::tuple& lse_parts, nb::handle backend) {
  Call call("merge_attention", backend, Derivative::kExists);
  call.check().value(!out_parts.empty(), "outs is empty, expected at least one part");
  std::vector<ConstTensor> outs;
  std::vector<ConstTensor> lses;
  for (const nb::handle part : out_parts) outs.push_back(call.input("a part of outs", part));
  for (const nb::handle part : lse_parts) lses.push_back(call.input("a part of lses", part));
  const Result out = call.result(out_layout(outs[0], outs[0]));
  const Result lse = call.result(lse_layout(outs[0]));
  call.run(merge_attention, MergeAttentionTensors{outs, lses, *out.tensor, *lse.tensor});
  return nb::make_tuple(out.array, lse.array);
}

}  // namespace

void bind_attention(nb::module_& module) {
  bind_attention_like<Attention>(module);
  define_operator(module, "merge_attention", merge);
}

}  // namespace seqkern::python
