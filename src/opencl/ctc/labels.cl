// Reduces labels of any format to a checked list per item. backend/ctc_problem.h has the rules.
#include "ctc/plan.cl"
#include "ctc/slices.cl"

enum { kPadded, kNegativePadded, kConcatenated, kSparse };

DEFINE_REDUCTION(group_count, long, ADD)

// Where a sparse entry belongs once they are sorted, or -1.
INLINE long place_of(Plan plan, Heads indices, long entry, const global uint* counts,
                     const global long* starts) {
  const long item = table_at(indices, entry, 0);
  const long position = table_at(indices, entry, 1);
  return item >= 0 && item < plan.batch && position >= 0 && position < counts[item] ? starts[item] + position
                                                                                    : -1;
}

// A single group.
kernel GROUP_OF(GROUP) void sort_entries(WORKSPACE, HEADS(indices), long rows) {
  local long scratch[GROUP + SEGMENTS];
  const Heads indices = AS_HEADS(indices);
  global uint* counts = ARRAY(uint, entry_counts);
  global long* starts = ARRAY(long, starts);
  global long* entries = ARRAY(long, entries);
  const Range slice = own_slice((Range){0, plan.batch});
  for (long item = slice.begin; item < slice.end; ++item) counts[item] = 0;
  sync_global();
  for (long entry = get_local_id(0); entry < rows; entry += GROUP) {
    const long item = table_at(indices, entry, 0);
    if (item >= 0 && item < plan.batch) atomic_inc(counts + item);
  }
  sync_global();
  long sum = 0;
  for (long item = slice.begin; item < slice.end; ++item) sum += counts[item];
  long start = sum_before(sum, scratch).x;
  for (long item = slice.begin; item < slice.end; start += counts[item++]) starts[item] = start;
  sync_global();
  for (long entry = get_local_id(0); entry < rows; entry += GROUP) {
    const long place = place_of(plan, indices, entry, counts, starts);
    if (place >= 0) entries[place] = entry;
  }
  sync_global();
  long faults = 0;  // Of two entries with one place, at least one does not find itself there.
  for (long entry = get_local_id(0); entry < rows; entry += GROUP) {
    const long place = place_of(plan, indices, entry, counts, starts);
    faults += place < 0 || entries[place] != entry;
  }
  sync_global();
  faults = group_count(faults, GROUP, scratch);
  for (long item = slice.begin; faults > 0 && item < slice.end; ++item) starts[item] = rows + 1;
}

INLINE long length_or_too_long(Heads lengths, long item, long columns) {
  const long length = table_at(lengths, 0, item);
  return length < 0 || length > columns ? columns + 1 : length;
}

// A single group.
kernel GROUP_OF(GROUP) void find_starts(WORKSPACE, HEADS(lengths), long columns) {
  local long scratch[GROUP + SEGMENTS];
  const Heads lengths = AS_HEADS(lengths);
  const Range slice = own_slice((Range){0, plan.batch});
  long sum = 0;
  for (long item = slice.begin; item < slice.end; ++item) sum += length_or_too_long(lengths, item, columns);
  long start = sum_before(sum, scratch).x;
  for (long item = slice.begin; item < slice.end; ++item) {
    ARRAY(long, starts)[item] = start;
    start += length_or_too_long(lengths, item, columns);
  }
}

// The columns of `values`, or sorted entries, that hold the item's labels. It ends before it begins if the
// item is invalid.
INLINE Range locate(long item, int format, Heads values, long columns, long start, long length,
                    local long* scratch) {
  long count = 0;
  for (long column = get_local_id(0); format == kNegativePadded && column < columns; column += GROUP) {
    count += table_at(values, item, column) >= 0;
  }
  count = group_count(count, GROUP, scratch);

  // A label after the padding draws some padding in, where it is a bad label.
  if (format == kNegativePadded) length = count;
  const Range range = {start, length >= 0 && length <= columns - start ? start + length : start - 1};
  return range;
}

// A group to an item. The order of the slots may vary between runs, and changes no result.
kernel GROUP_OF(GROUP) void read_labels(WORKSPACE, HEADS(input_lengths), HEADS(values), HEADS(lengths),
                                        long columns, int format, int collapse, int merge, BUFFER(counts)) {
  local long scratch[GROUP + SEGMENTS];
  local int is_bad;
  local int slots;
  const long item = get_group_id(0);
  const int own = get_local_id(0);
  const Heads values = AS_HEADS(values);
  const int frames = frames_of(plan, AS_HEADS(input_lengths), item);
  if (own == 0) {
    is_bad = frames < 0;
    slots = 1;
  }
  sync_group();
  const bool has_own_row = format == kPadded || format == kNegativePadded;
  const long length = format == kSparse ? ARRAY(uint, entry_counts)[item]
                      : lengths_buffer  ? table_at(AS_HEADS(lengths), 0, item)
                                        : 0;
  const Range source =
      locate(item, format, values, columns, has_own_row ? 0 : ARRAY(long, starts)[item], length, scratch);
#define LABEL_AT(column) \
  table_at(values, has_own_row ? item : 0, format == kSparse ? ARRAY(long, entries)[column] : (column))
  const Range slice = own_slice(source);
  const long label_before =
      slice.begin > source.begin && slice.begin < slice.end ? LABEL_AT(slice.begin - 1) : -1;

  bool has_fault = source.end < source.begin;
  long runs = 0;
  for (long column = slice.begin, last = label_before; column < slice.end; ++column) {
    const long label = LABEL_AT(column);
    has_fault |= label < 0 || label >= plan.classes || label == plan.blank;
    runs += label != last;
    last = label;
  }
  if (has_fault) atomic_or(&is_bad, 1);
  const long2 all_runs = sum_before(runs, scratch);
  const long count = collapse ? all_runs.y : source.end - source.begin;
  const long needed = merge ? 2 * count - all_runs.y : count;
  const int status = is_bad                ? kInvalid
                     : needed > frames     ? kInfeasible
                     : count >= plan.pairs ? kInvalid
                                           : kFeasible;

  global int* labels = ARRAY(int, labels) + item * (plan.pairs - 1);
  global int* some_position = ARRAY(int, some_position) + item * plan.classes;
  long place = collapse ? all_runs.x : slice.begin - source.begin;
  for (long column = slice.begin, last = label_before; status == kFeasible && column < slice.end; ++column) {
    const long label = LABEL_AT(column);
    if (collapse && label == last) continue;
    if (plan.slots > 0) atomic_xchg(some_position + label, (int)place);
    labels[place++] = last = label;
  }
  sync_global();

  const int slotted = status == kFeasible && plan.slots > 0 ? count : 0;
  global int* slot_of = ARRAY(int, slot_of_label) + item * (plan.pairs - 1);
  global int* classes = ARRAY(int, slot_classes) + item * plan.slots;
  for (int at = own; at < slotted; at += GROUP) {
    const int label = labels[at];
    if (some_position[label] != at) continue;
    const int slot = atomic_inc(&slots);
    slot_of[at] = slot;
    classes[slot] = label;
  }
  sync_global();
  for (int at = own; at < slotted; at += GROUP) {
    const int twin = some_position[labels[at]];
    if (twin != at) slot_of[at] = slot_of[twin];
  }

  if (own != 0) return;
  if (plan.slots > 0) classes[0] = plan.blank;
  ITEMS[item] = status == kFeasible ? (Item){status, frames, (int)count, slots} : (Item){status, 0, 0, 0};
  if (counts_buffer)
    AS_POINTER(long2, counts)[item] = status == kInvalid ? (long2)(0) : (long2)(frames, needed);
}
