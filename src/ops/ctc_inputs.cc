#include "ops/ctc_inputs.h"

#include <algorithm>
#include <vector>

#include "backend/ctc_labels.h"
#include "ops/checks.h"

namespace seqkern {
namespace {

// Results are i32, and kernels count an item's states, twice its labels, in that type.
constexpr int64_t kMaxSize = int64_t{1} << 30;

IntegerTable table_of(const std::optional<ConstTensor>& tensor) {
  if (!tensor) return {};
  const int last = tensor->rank() - 1;
  const bool on_host = tensor->device == Device{} || tensor->empty();
  return {.elements = {with_address(*tensor).data, tensor->dtype, on_host, 1},
          .rows = last == 1 ? tensor->size(0) : 1,
          .columns = tensor->size(last),
          .row_stride = last == 1 ? tensor->strides[0] : 0,
          .column_stride = tensor->strides[last]};
}

// Whether the host can tell where each item's labels lie.
bool has_host_spans(const CtcTargets& targets) {
  return targets.lengths.elements.on_host && targets.indices.elements.on_host &&
         (targets.format != LabelFormat::kNegativePadded || targets.values.elements.on_host);
}

// `all` starts at the first entry, and has their order.
void check_indices(const Checker& check, const IntegerTable& indices, const LabelSpan& all, int64_t batch) {
  int64_t last_item = -1;
  int64_t expected = 0;
  for (int64_t place = 0; place < indices.rows; ++place) {
    const int64_t entry = all.column(place);
    const int64_t item = indices.at(entry, 0);
    const int64_t position = indices.at(entry, 1);
    check.value(item >= 0 && item < batch, "the labels' indices[", entry, "] is for item ", item,
                ", expected an item in [0, ", batch, ")");
    expected = item == last_item ? expected + 1 : 0;
    check.value(position == expected, "the labels' indices[", entry, "] is position ", position, " of item ",
                item, ", expected position ", expected, ": an item has each of 0, 1, 2 and so on once");
    last_item = item;
  }
}

void check_labels_of(const Checker& check, const CtcInputs& inputs, const CtcTargets& targets, int64_t item,
                     const LabelSpan& span, bool must_be_feasible) {
  const LabelCounts counts = for_each_label(targets, span, [&](int64_t position, int64_t label) {
    check.value(label >= 0 && label < inputs.classes && label != inputs.blank, "label ", position,
                " of item ", item, " is ", label, ", expected a class in [0, ", inputs.classes,
                ") other than the blank, ", inputs.blank);
  });
  if (!inputs.input_lengths.elements.on_host) return;
  const int64_t frames = inputs.frames_of(item);
  if (must_be_feasible) check_feasible(check, item, {frames, counts.needed_frames});
  check.value(counts.needed_frames > frames || counts.labels <= targets.max_labels, "item ", item, " has ",
              counts.labels, " labels, expected at most max_labels, ", targets.max_labels);
}

}  // namespace

void check_ctc_inputs(const Checker& check, const Layout& logits,
                      const std::optional<ConstTensor>& input_lengths, int64_t blank) {
  check_floating(check, "logits", logits);
  check.value(logits.rank() == 3, "logits has shape ", logits.shape,
              ", expected rank 3: (frames, batch, classes)");
  check.value(std::ranges::max(logits.shape) < kMaxSize, "logits has shape ", logits.shape,
              ", expected sizes below 2^30");
  const int64_t classes = logits.size(2);
  check.value(classes == 0 || (blank >= -classes && blank < classes), "blank is ", blank,
              ", expected a class in [", -classes, ", ", classes, ")");
  if (!input_lengths) return;
  check_integer(check, "input_lengths", *input_lengths);
  check_shape(check, "input_lengths", *input_lengths, {logits.size(1)}, "one per item of logits");
}

void check_ctc_labels(const Checker& check, const CtcLabels& labels, int64_t batch,
                      std::optional<int64_t> max_labels) {
  const Layout& values = labels.values;
  check.value(max_labels.value_or(0) >= 0, "max_labels is ", max_labels.value_or(0), ", expected 0 or more");
  check_integer(check, "labels", values);
  if (labels.indices) {
    check.value(!labels.lengths, "label_lengths is given with sparse labels, expected none");
    check.value(values.rank() == 1, "the labels' values have shape ", values.shape, ", expected rank 1");
    check_integer(check, "the labels' indices", *labels.indices);
    if (values.empty() && labels.indices->shape == Dims{0}) return;
    check_shape(check, "the labels' indices", *labels.indices, {values.size(0), 2},
                "an item and a position for each value");
    return;
  }
  check.value(values.rank() == 2 || (values.rank() == 1 && labels.lengths), "labels has shape ", values.shape,
              ", expected (batch, labels), or rank 1 with label_lengths");
  check.value(values.rank() == 1 || values.size(0) == batch, "labels has ", values.size(0),
              " items, expected the ", batch, " of logits");
  if (!labels.lengths) return;
  const Layout& lengths = *labels.lengths;
  check_integer(check, "label_lengths", lengths);
  check.value(lengths.rank() == 1, "label_lengths has shape ", lengths.shape, ", expected rank 1");
  check.value(lengths.size(0) == batch, "labels or label_lengths has ", lengths.size(0),
              " items, expected the ", batch, " of logits");
}

CtcInputs reduce_ctc_inputs(const ConstTensor& logits, const std::optional<ConstTensor>& input_lengths,
                            int64_t blank) {
  const int64_t classes = logits.size(2);
  return {.frames = logits.size(0),
          .batch = logits.size(1),
          .classes = classes,
          .blank = classes > 0 ? (blank + classes) % classes : 0,
          .logits = frames_view(logits),
          .input_lengths = table_of(input_lengths)};
}

CtcTargets reduce_ctc_labels(const CtcLabels& labels, int64_t frames, std::optional<int64_t> max_labels) {
  const IntegerTable values = table_of(labels.values);
  const LabelFormat format = labels.indices              ? LabelFormat::kSparse
                             : labels.values.rank() == 1 ? LabelFormat::kConcatenated
                             : labels.lengths            ? LabelFormat::kPadded
                                                         : LabelFormat::kNegativePadded;
  IntegerTable indices = table_of(labels.indices);
  if (labels.indices) indices.rows = values.columns;  // An empty list has no rows, and not one empty row.
  return {.format = format,
          .values = values,
          .lengths = table_of(labels.lengths),
          .indices = indices,
          .collapse_repeated = false,
          .merge_repeated = true,
          .max_labels = std::min({frames, values.columns, max_labels.value_or(frames)})};
}

bool is_on_host(const CtcInputs& inputs, const CtcTargets& targets) {
  return inputs.input_lengths.elements.on_host && targets.values.elements.on_host && has_host_spans(targets);
}

void check_input_lengths(const Checker& check, const CtcInputs& inputs) {
  if (!inputs.input_lengths || !inputs.input_lengths.elements.on_host) return;
  for (int64_t item = 0; item < inputs.batch; ++item) {
    check.value(inputs.frames_of(item) >= 0, "input_lengths of item ", item, " is ",
                inputs.input_lengths[item], ", expected 0 to the ", inputs.frames, " frames of logits");
  }
}

int64_t check_label_values(const Checker& check, const CtcInputs& inputs, const CtcTargets& targets,
                           bool must_be_feasible) {
  check_input_lengths(check, inputs);
  if (!has_host_spans(targets)) return targets.max_labels;
  std::vector<int64_t> order(is_sorted(targets.indices) ? 0 : targets.indices.rows);
  LabelSpan span{.order = order.empty() ? nullptr : sort_entries(targets.indices, order.data())};
  check_indices(check, targets.indices, span, inputs.batch);
  const int64_t columns = targets.values.columns;
  int64_t longest = 0;
  for (int64_t item = 0; item < inputs.batch; ++item) {
    span = label_span(targets, item, span);
    check.value(span.count >= 0 && span.count <= columns - span.first, "label_lengths of item ", item, " is ",
                span.count, ", expected 0 to the ", columns - span.first, " that labels has for it");
    if (targets.values.elements.on_host)
      check_labels_of(check, inputs, targets, item, span, must_be_feasible);
    longest = std::max(longest, span.count);
  }
  check.value(targets.format != LabelFormat::kConcatenated || span.first + span.count == columns,
              "label_lengths add up to ", span.first + span.count, ", expected the ", columns, " of labels");
  return std::min(longest, targets.max_labels);
}

void check_feasible(const Checker& check, int64_t item, FrameCounts counts) {
  check.value(counts.frames >= counts.needed, "item ", item, " is infeasible: it has ", counts.frames,
              " frames, expected at least ", counts.needed,
              " for its labels (infeasible='zero' or 'inf' lets such items pass)");
}

}  // namespace seqkern
