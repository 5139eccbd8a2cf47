#include "seqkern/attention.h"

#include <algorithm>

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

BlockSize to_block_size(const Checker& check, nb::handle size) {
  if (!is_list(size)) {
    const int64_t both = to_integer({check, "the mask's size", size});
    return {both, both};
  }
  const nb::tuple sides(size);
  check.value(sides.size() == 2, "the mask's size has ", sides.size(),
              " sides, expected (queries, keys) or one number");
  return {to_integer({check, "the mask's size", sides[0]}), to_integer({check, "the mask's size", sides[1]})};
}

// A scale of 8-bit keys or values is a number or an array. The latter becomes a number if it has one element
// that a device cannot reach.
void read_cache_scale(Call& call, const Named& scale, Device device, std::optional<double>& all,
                      std::optional<ConstTensor>& rows) {
  if (scale.value.is_none()) return;
  if (is_list(scale.value)) scale.fail_type("a number or a float32 array");
  if (!find_array_type(scale.value)) {
    all = to_real(scale);
    return;
  }
  const ConstTensor array = call.input(scale.name, scale.value);
  const bool is_single = array.rank() <= 3 && std::ranges::count(array.shape, 1) == array.rank();
  if (is_single && array.dtype == DType::kF32 && array.device == Device{} && device != Device{} &&
      array.data) {
    all = *static_cast<const float*>(array.data);
  } else {
    rows = array;
  }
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
    if (fields["mask_block"_field].is_none()) {
      tensors.mask = call.optional_input("mask", fields["mask"_field]);
    } else {
      options.mask_block = to_block_size(check, fields["mask_block"_field]);
      const ConstTensor visible = call.input("the mask's visible", fields["mask"_field]);
      check.type(visible.dtype == DType::kBool, "mask has type ", visible.dtype,
                 ", expected bool for a mask of blocks");
      tensors.mask = visible;
    }
    tensors.distance_bias = call.optional_input("distance_bias", fields["distance_bias"_field]);
    tensors.sinks = call.small_input("sinks", fields["sinks"_field], accumulator_of(tensors.q.dtype));
    tensors.kv_lengths = call.small_input("kv_lengths", fields["kv_lengths"_field], DType::kI64);
    const Named k_scale{check, "k_scale", fields["k_scale"_field]};
    const Named v_scale{check, "v_scale", fields["v_scale"_field]};
    if constexpr (requires { tensors.pages; }) {
      read_cache_scale(call, k_scale, tensors.k.device, options.k_scale, tensors.k_scale);
      read_cache_scale(call, v_scale, tensors.k.device, options.v_scale, tensors.v_scale);
      tensors.pages = call.small_table("pages", fields["pages"_field]);
    } else {
      check.value(fields["pages"_field].is_none(),
                  "pages is given, expected none: paged keys have no backward");
      for (const Named& scale : {k_scale, v_scale})
        check.value(scale.value.is_none(), scale.name,
                    " is given, expected none: 8-bit keys have no backward");
    }
    return options;
  }

  static std::array<Gradient, 6> gradients(BackwardTensors& tensors) {
    return {{{tensors.dq, tensors.q},
             {tensors.dk, tensors.k},
             {tensors.dv, tensors.v},
             {tensors.dmask, tensors.mask.value_or(ConstTensor{})},
             {tensors.ddistance_bias, tensors.distance_bias.value_or(ConstTensor{})},
             {tensors.dsinks, tensors.sinks.value_or(ConstTensor{})}}};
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
