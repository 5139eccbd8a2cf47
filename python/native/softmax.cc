#include "seqkern/softmax.h"

#include <algorithm>
#include <string>

#include "call.h"
#include "core/views.h"
#include "fields.h"
#include "operators.h"
#include "ops/softmax_post_ops.h"
#include "values.h"

namespace seqkern::python {
namespace {

using Given = Fields<"SOFTMAX">;

bool is_instance(nb::handle value, const char* class_name) {
  static const nb::handle kModule = nb::module_::import_("seqkern._softmax_options").release();
  return nb::isinstance(value, nb::object(kModule.attr(class_name)));
}

nb::tuple to_items(const Named& list) {
  if (!is_list(list.value)) list.fail_type("a list or a tuple");
  return nb::tuple(list.value);
}

// An array on the host is read here, so that any back end can have it.
double read_scale(Call& call, const char* name, nb::handle value, std::optional<ConstTensor>& tensor) {
  const Checker& check = call.check();
  if (!find_array_type(value)) return to_real({check, name, value});
  tensor = call.small_input(name, value, DType::kF64);
  if (!tensor || tensor->device != Device{}) return 1;
  const ConstTensor host = *std::exchange(tensor, std::nullopt);
  check.type(is_floating(host.dtype), name, " has type ", host.dtype, ", expected a floating type");
  check.value(std::ranges::count(host.shape, 1) == host.rank() && host.data != nullptr, name, " has shape ",
              host.shape, ", expected one element");
  return VectorView{host.data, host.dtype}.real(0);
}

Blocked to_blocked(const Checker& check, nb::handle given) {
  if (!is_instance(given, "Blocked")) Named{check, "blocked", given}.fail_type("a seqkern.Blocked or None");
  std::vector<int64_t> shape;
  for (const nb::handle size : to_items({check, "blocked's shape", given.attr("shape")})) {
    shape.push_back(to_integer({check, "a size of blocked's shape", size}));
  }
  check.value(shape.size() <= kMaxRank, "blocked has rank ", shape.size(), ", expected at most ", kMaxRank);
  Blocked blocked{Dims(shape)};
  for (const nb::handle block : to_items({check, "blocked's blocks", given.attr("blocks")})) {
    const nb::tuple pair = to_items({check, "a block", block});
    check.value(pair.size() == 2, "a block has ", pair.size(), " items, expected (axis, size)");
    blocked.blocks.push_back(
        {to_integer({check, "a block's axis", pair[0]}), to_integer({check, "a block's size", pair[1]})});
  }
  return blocked;
}

PostOp::Kind to_kind(const Named& name, PostOp::Kind first, PostOp::Kind last) {
  const std::string text = to_text(name);
  std::string known;
  for (int kind = first; kind <= last; ++kind) {
    if (kPostOpForms[kind].name == text) return static_cast<PostOp::Kind>(kind);
    known.append(kind == first ? "" : ", ").append(kPostOpForms[kind].name);
  }
  name.check.fail<ValueError>(name.name, " is the unknown '", text, "', expected one of ", known);
}

PostOp to_post_op(Call& call, nb::handle given, std::vector<ConstTensor>& operands) {
  const Checker& check = call.check();
  const auto parameter = [&](const char* field, const char* name) {
    const nb::object value = given.attr(field);
    return to_optional_real({check, name, value});
  };
  if (is_instance(given, "Sum")) return {PostOp::kSum, parameter("scale", "a Sum post-op's scale")};
  if (is_instance(given, "Eltwise")) {
    return {to_kind({check, "an Eltwise post-op's name", given.attr("name")}, PostOp::kRelu, PostOp::kRound),
            parameter("alpha", "a post-op's alpha"), parameter("beta", "a post-op's beta")};
  }
  if (!is_instance(given, "Binary"))
    Named{check, "a post-op", given}.fail_type("a seqkern.Sum, Binary or Eltwise");
  const PostOp::Kind kind =
      to_kind({check, "a Binary post-op's name", given.attr("name")}, PostOp::kAdd, PostOp::kNe);
  constexpr const char* kOperand = "a post-op's operand";
  const nb::object operand = given.attr("w");
  if (!is_vector(operand)) return {kind, to_real({check, kOperand, operand})};
  operands.push_back(call.input(kOperand, operand));
  return {kind};
}

// All but the post-ops.
SoftmaxOptions read_options(Call& call, Given fields, SoftmaxScales& scales, bool takes_mask) {
  const Checker& check = call.check();
  return {.axis = to_integer({check, "axis", fields["axis"_field]}),
          .log = fields.is_true("log"_field),
          .logit_scale = read_scale(call, "logit_scale", fields["logit_scale"_field], scales.logit),
          .inf_as_zero = fields.is_true("inf_as_zero"_field),
          .src_scale = read_scale(call, "src_scale", fields["src_scale"_field], scales.src),
          .dst_scale = read_scale(call, "dst_scale", fields["dst_scale"_field], scales.dst),
          .dropout = call.dropout(fields["dropout"_field], takes_mask),
          .blocked = fields["blocked"_field].is_none()
                         ? std::nullopt
                         : std::optional(to_blocked(check, fields["blocked"_field]))};
}

std::optional<DType> to_result_type(const Checker& check, nb::handle given, bool takes_bytes) {
  const std::optional<DType> wanted = to_optional_dtype(given);
  if (!wanted) return std::nullopt;
  const DType dtype = *wanted;
  check.type(is_floating(dtype) || (takes_bytes && (dtype == DType::kI8 || dtype == DType::kU8)), "dtype is ",
             dtype, ", expected float64, float32, float16",
             takes_bytes ? ", bfloat16, int8 or uint8" : " or bfloat16");
  return dtype;
}

// The caller's `out`, or a new array in the order of `like`.
Result make_result(Call& call, const Layout& like, std::optional<DType> wanted, nb::handle out,
                   bool is_read) {
  const Checker& check = call.check();
  if (out.is_none()) {
    check.value(!is_read, "out is None, expected an array whose contents the Sum post-op can add");
    Layout layout = like.dense_like(like.shape);
    layout.dtype = wanted.value_or(is_floating(like.dtype) ? like.dtype : DType::kF32);
    return call.result(layout);
  }
  Result result = call.result("out", out, {.may_be_input = true, .is_read = is_read});
  const DType found = result.tensor->dtype;
  check.type(!wanted || found == *wanted, "out has type ", found, ", expected ", wanted.value_or(found),
             ", as dtype");
  return result;
}

nb::object run_forward(nb::handle x, const nb::tuple& tuple, nb::handle out) {
  const Given fields(tuple);
  Call call("softmax", fields["backend"_field], Derivative::kExists);
  SoftmaxTensors tensors{.x = call.input("x", x), .out = {}};
  SoftmaxOptions options = read_options(call, fields, tensors.scales, true);
  for (const nb::handle post_op : to_items({call.check(), "post_ops", fields["post_ops"_field]})) {
    options.post_ops.push_back(to_post_op(call, post_op, tensors.operands));
  }
  const bool has_sum = std::ranges::count(options.post_ops, PostOp::kSum, &PostOp::kind) > 0;
  const Result result =
      make_result(call, tensors.x, to_result_type(call.check(), fields["dtype"_field], true), out, has_sum);
  tensors.out = *result.tensor;
  const nb::object mask = options.dropout ? nb::object(fields["dropout"_field].attr("mask")) : nb::none();
  if (!mask.is_none()) tensors.mask = call.result("dropout's mask", mask).tensor;
  call.run(softmax, tensors, options);
  return result.array;
}

nb::object run_backward(nb::handle dy, nb::handle y, const nb::tuple& tuple, nb::handle out) {
  const Given fields(tuple);
  Call call("softmax_backward", fields["backend"_field]);
  SoftmaxBackwardTensors tensors{.dy = call.input("dy", dy), .y = call.input("y", y), .dx = {}};
  const SoftmaxOptions options = read_options(call, fields, tensors.scales, false);
  const Result result =
      make_result(call, tensors.dy, to_result_type(call.check(), fields["dtype"_field], false), out, false);
  tensors.dx = *result.tensor;
  call.run(softmax_backward, tensors, options);
  return result.array;
}

}  // namespace

void bind_softmax(nb::module_& module) {
  define_operator(module, "softmax", run_forward);
  define_operator(module, "softmax_backward", run_backward);
}

}  // namespace seqkern::python
