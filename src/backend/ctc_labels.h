// Reads CTC's labels on the host, whatever their format.
#pragma once

#include <cstdint>

#include "backend/ctc_problem.h"
#include "core/inline.h"

namespace seqkern {

// Whether sparse labels' entries rise by item and then by position. If not, `sort_entries` lists them so in
// `order`, and returns that.
bool is_sorted(const IntegerTable& indices);
const int64_t* sort_entries(const IntegerTable& indices, int64_t* order);

// Where an item's labels lie in CtcTargets::values.
struct LabelSpan {
  int64_t row = 0;
  int64_t first = 0;
  int64_t count = 0;
  const int64_t* order = nullptr;  // Of sparse entries that are not sorted.

  SEQKERN_HOST_INLINE int64_t column(int64_t position) const {
    return order ? order[first + position] : first + position;
  }
};

// `last` is the span of the item before, or an empty one with the `order`. Of the values only negative
// padding is read.
SEQKERN_HOST_INLINE LabelSpan label_span(const CtcTargets& targets, int64_t item, const LabelSpan& last) {
  const int64_t columns = targets.values.columns;
  const int64_t next = last.first + last.count;
  int64_t count = 0;
  switch (targets.format) {
    case LabelFormat::kPadded: return {item, 0, targets.lengths[item]};
    case LabelFormat::kConcatenated: return {0, next, targets.lengths[item]};
    case LabelFormat::kNegativePadded:
      for (count = columns; count > 0 && targets.values.at(item, count - 1) < 0;) --count;
      return {item, 0, count};
    default:
      while (next + count < columns && targets.indices.at(last.column(last.count + count), 0) == item)
        ++count;
      return {0, next, count, last.order};
  }
}

struct LabelCounts {
  int64_t labels = 0;  // After collapsing.
  int64_t needed_frames = 0;
};

// Calls visit(position, label) for the labels that are left after collapsing.
template <class Visit>
SEQKERN_HOST_INLINE LabelCounts for_each_label(const CtcTargets& targets, const LabelSpan& span,
                                               Visit visit) {
  LabelCounts counts;
  int64_t last = 0;
  for (int64_t position = 0; position < span.count; ++position) {
    const int64_t label = targets.values.at(span.row, span.column(position));
    const bool repeats = position > 0 && label == last;
    last = label;
    if (repeats && targets.collapse_repeated) continue;
    visit(position, label);
    ++counts.labels;
    counts.needed_frames += repeats && targets.merge_repeated ? 2 : 1;
  }
  return counts;
}

}  // namespace seqkern
