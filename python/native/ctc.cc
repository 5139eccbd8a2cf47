#include "seqkern/ctc.h"

#include <string>

#include "call.h"
#include "operators.h"
#include "values.h"

namespace seqkern::python {
namespace {

// A flat list or a nested one, or an array.
std::optional<ConstTensor> integers(Call& call, const char* name, nb::handle values) {
  const bool is_nested = is_list(values) && nb::len(values) > 0 && is_list(values[0]);
  return is_nested ? call.small_table(name, values) : call.small_input(name, values, DType::kI64);
}

CtcLabels read_labels(Call& call, nb::handle values, nb::handle lengths, nb::handle indices) {
  const std::optional<ConstTensor> tensor = integers(call, "labels", values);
  if (!tensor) Named{call.check(), "labels", values}.fail_type("a list, an array or a seqkern.SparseLabels");
  return {*tensor, integers(call, "label_lengths", lengths), integers(call, "the labels' indices", indices)};
}

CtcInfeasible read_infeasible(const Named& name) {
  const std::string word = to_text(name);
  name.check.value(word == "error" || word == "zero" || word == "inf", "infeasible is '", word,
                   "', expected 'error', 'zero' or 'inf'");
  return word == "error"  ? CtcInfeasible::kError
         : word == "zero" ? CtcInfeasible::kZero
                          : CtcInfeasible::kInf;
}

// Logits of another rank are refused before their results are looked at.
int64_t size_of_axis(const Layout& logits, int axis) { return logits.rank() == 3 ? logits.size(axis) : 0; }

Result per_item(Call& call, const Layout& logits, DType dtype) {
  return call.result(Layout::dense(dtype, {size_of_axis(logits, 1)}));
}

Result per_frame(Call& call, const Layout& logits, DType dtype) {
  return call.result(Layout::dense(dtype, {size_of_axis(logits, 1), size_of_axis(logits, 0)}));
}

nb::tuple loss(nb::handle logits, nb::handle labels, nb::handle label_lengths, nb::handle indices,
               nb::handle input_lengths, nb::handle blank, nb::handle backend, bool collapse_repeated,
               bool merge_repeated, nb::handle infeasible, bool return_grad, nb::handle normalize) {
  Call call("ctc_loss", backend);
  const ConstTensor input = call.input("logits", logits);
  const CtcLossOptions options{
      .blank = to_integer({call.check(), "blank", blank}),
      .collapse_repeated = collapse_repeated,
      .merge_repeated = merge_repeated,
      .infeasible = read_infeasible({call.check(), "infeasible", infeasible}),
      .normalize = normalize.is_none() ? std::nullopt : std::optional(nb::cast<bool>(normalize))};
  const CtcLabels targets = read_labels(call, labels, label_lengths, indices);
  const std::optional<ConstTensor> lengths = integers(call, "input_lengths", input_lengths);
  const Result losses = per_item(call, input, accumulator_of(input.dtype));
  const Result grad = return_grad ? call.result(input.dense_like(input.shape)) : Result{};
  call.run(ctc_loss, CtcLossTensors{input, targets, *losses.tensor, grad.tensor, lengths}, options);
  return nb::make_tuple(losses.array, grad.array);
}

nb::tuple align(nb::handle logits, nb::handle labels, nb::handle label_lengths, nb::handle indices,
                nb::handle input_lengths, nb::handle blank, nb::handle backend, bool normalize,
                bool return_frame_scores) {
  Call call("ctc_align", backend);
  const ConstTensor input = call.input("logits", logits);
  const CtcAlignOptions options{.blank = to_integer({call.check(), "blank", blank}), .normalize = normalize};
  const CtcLabels targets = read_labels(call, labels, label_lengths, indices);
  const std::optional<ConstTensor> lengths = integers(call, "input_lengths", input_lengths);
  const Result path = per_frame(call, input, DType::kI32);
  const Result score = per_item(call, input, accumulator_of(input.dtype));
  const Result shares = return_frame_scores ? per_frame(call, input, accumulator_of(input.dtype)) : Result{};
  call.run(ctc_align, CtcAlignTensors{input, targets, *path.tensor, *score.tensor, lengths, shares.tensor},
           options);
  return return_frame_scores ? nb::make_tuple(path.array, score.array, shares.array)
                             : nb::make_tuple(path.array, score.array);
}

nb::tuple decode(nb::handle logits, nb::handle input_lengths, nb::handle blank, nb::handle backend,
                 bool merge_repeated) {
  Call call("ctc_greedy_decode", backend);
  const ConstTensor input = call.input("logits", logits);
  const CtcDecodeOptions options{to_integer({call.check(), "blank", blank}), merge_repeated};
  const std::optional<ConstTensor> lengths = integers(call, "input_lengths", input_lengths);
  const Result labels = per_frame(call, input, DType::kI32);
  const Result counts = per_item(call, input, DType::kI32);
  call.run(ctc_greedy_decode, CtcDecodeTensors{input, *labels.tensor, *counts.tensor, lengths}, options);
  return nb::make_tuple(labels.array, counts.array);
}

}  // namespace

void bind_ctc(nb::module_& module) {
  module.attr("CTC_LOG_SUM_TOLERANCE") = kCtcLogSumTolerance;
  const auto any = nb::arg().none();
  module.def("ctc_loss", loss, any, any, any, any, any, any, any, nb::arg(), nb::arg(), any, nb::arg(), any);
  module.def("ctc_align", align, any, any, any, any, any, any, any, nb::arg(), nb::arg());
  module.def("ctc_greedy_decode", decode, any, any, any, any, nb::arg());
}

}  // namespace seqkern::python
