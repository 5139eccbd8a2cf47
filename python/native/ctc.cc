#include "seqkern/ctc.h"

#include <string>

#include "call.h"
#include "fields.h"
#include "operators.h"
#include "values.h"

namespace seqkern::python {
namespace {

// A flat list or a nested one, or an array.
std::optional<ConstTensor> integers(Call& call, const char* name, nb::handle values) {
  const bool is_nested = is_list(values) && nb::len(values) > 0 && is_list(values[0]);
  return is_nested ? call.small_table(name, values) : call.small_input(name, values, DType::kI64);
}

template <Literal kTable>
CtcLabels read_labels(Call& call, Fields<kTable> fields) {
  const nb::handle values = fields["labels"_field];
  const std::optional<ConstTensor> tensor = integers(call, "labels", values);
  if (!tensor) Named{call.check(), "labels", values}.fail_type("a list, an array or a seqkern.SparseLabels");
  return {*tensor, integers(call, "label_lengths", fields["label_lengths"_field]),
          integers(call, "the labels' indices", fields["indices"_field])};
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

nb::tuple loss(nb::handle logits, const nb::tuple& tuple) {
  const Fields<"CTC_LOSS"> fields(tuple);
  const nb::handle normalize = fields["normalize"_field];
  Call call("ctc_loss", fields["backend"_field]);
  const ConstTensor input = call.input("logits", logits);
  const CtcLossOptions options{
      .blank = to_integer({call.check(), "blank", fields["blank"_field]}),
      .collapse_repeated = fields.is_true("collapse_repeated"_field),
      .merge_repeated = fields.is_true("merge_repeated"_field),
      .infeasible = read_infeasible({call.check(), "infeasible", fields["infeasible"_field]}),
      .normalize = normalize.is_none() ? std::nullopt : std::optional(nb::cast<bool>(normalize))};
  const CtcLabels targets = read_labels(call, fields);
  const std::optional<ConstTensor> lengths = integers(call, "input_lengths", fields["input_lengths"_field]);
  const Result losses = per_item(call, input, accumulator_of(input.dtype));
  const Result grad =
      fields.is_true("return_grad"_field) ? call.result(input.dense_like(input.shape)) : Result{};
  call.run(ctc_loss, CtcLossTensors{input, targets, *losses.tensor, grad.tensor, lengths}, options);
  return nb::make_tuple(losses.array, grad.array);
}

nb::tuple align(nb::handle logits, const nb::tuple& tuple, bool return_frame_scores) {
  const Fields<"CTC_ALIGN"> fields(tuple);
  Call call("ctc_align", fields["backend"_field]);
  const ConstTensor input = call.input("logits", logits);
  const CtcAlignOptions options{.blank = to_integer({call.check(), "blank", fields["blank"_field]}),
                                .normalize = fields.is_true("normalize"_field)};
  const CtcLabels targets = read_labels(call, fields);
  const std::optional<ConstTensor> lengths = integers(call, "input_lengths", fields["input_lengths"_field]);
  const Result path = per_frame(call, input, DType::kI32);
  const Result score = per_item(call, input, accumulator_of(input.dtype));
  const Result shares = return_frame_scores ? per_frame(call, input, accumulator_of(input.dtype)) : Result{};
  call.run(ctc_align, CtcAlignTensors{input, targets, *path.tensor, *score.tensor, lengths, shares.tensor},
           options);
  return return_frame_scores ? nb::make_tuple(path.array, score.array, shares.array)
                             : nb::make_tuple(path.array, score.array);
}

nb::tuple decode(nb::handle logits, const nb::tuple& tuple) {
  const Fields<"CTC_GREEDY_DECODE"> fields(tuple);
  Call call("ctc_greedy_decode", fields["backend"_field]);
  const ConstTensor input = call.input("logits", logits);
  const CtcDecodeOptions options{to_integer({call.check(), "blank", fields["blank"_field]}),
                                 fields.is_true("merge_repeated"_field)};
  const std::optional<ConstTensor> lengths = integers(call, "input_lengths", fields["input_lengths"_field]);
  const Result labels = per_frame(call, input, DType::kI32);
  const Result counts = per_item(call, input, DType::kI32);
  call.run(ctc_greedy_decode, CtcDecodeTensors{input, *labels.tensor, *counts.tensor, lengths}, options);
  return nb::make_tuple(labels.array, counts.array);
}

}  // namespace

void bind_ctc(nb::module_& module) {
  module.attr("CTC_LOG_SUM_TOLERANCE") = kCtcLogSumTolerance;
  define_operator(module, "ctc_loss", loss);
  define_operator(module, "ctc_align", align);
  define_operator(module, "ctc_greedy_decode", decode);
}

}  // namespace seqkern::python
