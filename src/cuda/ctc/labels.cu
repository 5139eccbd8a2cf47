// Reduces labels of any format to a checked list per item.
#include "cuda/ctc/stages.h"
#include "cuda/ctc/team.cuh"

namespace seqkern::cuda {
namespace {

using gpu::ItemStatus;

constexpr int kThreads = 256;

// For a single block, in which a thread takes a slice of the items.
template <class Length>
__device__ void find_starts(Length length_of, int64_t batch, int64_t* starts) {
  __shared__ int64_t sums[Team::kLargest];
  const int64_t share = ceil_div(batch, blockDim.x);
  const Range slice{threadIdx.x * share, lesser((threadIdx.x + 1) * share, batch)};
  int64_t sum = 0;
  for (int64_t item = slice.begin; item < slice.end; ++item) sum += length_of(item);
  sums[threadIdx.x] = sum;
  __syncthreads();
  int64_t start = 0;
  for (unsigned earlier = 0; earlier < threadIdx.x && !slice.empty(); ++earlier) start += sums[earlier];
  for (int64_t item = slice.begin; item < slice.end; start += length_of(item++)) starts[item] = start;
}

// A single block.
__global__ void __launch_bounds__(kThreads)
    starts_kernel(const __grid_constant__ CtcTargets targets, int64_t batch, int64_t* starts) {
  const auto length_of = [&](int64_t item) {
    const int64_t length = targets.lengths[item];
    return length < 0 || length > targets.values.columns ? targets.values.columns + 1 : length;
  };
  find_starts(length_of, batch, starts);
}

// A single block. An entry's place follows from its position and the counts of the items before it.
__global__ void __launch_bounds__(Team::kLargest)
    sort_kernel(const __grid_constant__ IntegerTable indices, int64_t batch, gpu::ItemArrays arrays) {
  const auto for_each = [](int64_t count, auto visit) {
    for (int64_t index = threadIdx.x; index < count; index += Team::kLargest) visit(index);
    __syncthreads();
  };
  const auto is_item = [&](int64_t item) { return item >= 0 && item < batch; };
  const auto place_of = [&](int64_t entry) -> int64_t* {
    const int64_t item = indices.at(entry, 0);
    const int64_t position = indices.at(entry, 1);
    const bool exists = is_item(item) && position >= 0 && position < arrays.entry_counts[item];
    return exists ? arrays.entries + arrays.starts[item] + position : nullptr;
  };

  for_each(batch, [&](int64_t item) { arrays.entry_counts[item] = 0; });
  for_each(indices.rows, [&](int64_t entry) {
    if (const int64_t item = indices.at(entry, 0); is_item(item)) atomicAdd(arrays.entry_counts + item, 1U);
  });
  find_starts([&](int64_t item) { return arrays.entry_counts[item]; }, batch, arrays.starts);
  __syncthreads();
  for_each(indices.rows, [&](int64_t entry) {
    if (int64_t* place = place_of(entry)) *place = entry;
  });
  bool is_bad = false;  // Of two entries with one place, at least one does not find itself there.
  for_each(indices.rows, [&](int64_t entry) {
    const int64_t* place = place_of(entry);
    is_bad |= !place || *place != entry;
  });
  if (__syncthreads_or(is_bad))
    for_each(batch, [&](int64_t item) { arrays.starts[item] = indices.rows + 1; });
}

// The columns of `values`, or sorted entries, with the item's labels. Negative in size if it is invalid.
__device__ Range locate(const Team& team, const CtcTargets& targets, const gpu::ItemArrays& arrays) {
  constexpr Range kNowhere{0, -1};
  const int64_t item = team.row;
  const int64_t columns = targets.values.columns;
  if (targets.format == LabelFormat::kNegativePadded) {
    // A label after the padding draws some padding into the range, where it is a bad label.
    int64_t count = 0;
    for (int64_t column = team.member; column < columns; column += kThreads) {
      count += targets.values.at(item, column) >= 0;
    }
    return {0, team.sum(count)};
  }
  const int64_t length =
      targets.format == LabelFormat::kSparse ? arrays.entry_counts[item] : targets.lengths[item];
  const int64_t begin = targets.format == LabelFormat::kPadded ? 0 : arrays.starts[item];
  return length < 0 || length > columns - begin ? kNowhere : Range{begin, begin + length};
}

// Returns the number of slots. Their order may vary between runs, and changes no result.
__device__ int assign_slots(const Team& team, const CtcInputs& inputs, const gpu::SlotArrays& slot,
                            const int32_t* labels, int count, int32_t* slot_of) {
  __shared__ int taken;
  int32_t* classes = slot.classes + team.row * slot.slots;
  int32_t* some_position = slot.some_position + team.row * inputs.classes;
  if (team.member == 0) {
    taken = 1;
    classes[0] = static_cast<int32_t>(inputs.blank);
  }
  for (int at = team.member; at < count; at += kThreads) atomicExch(&some_position[labels[at]], at);
  team.sync();
  for (int at = team.member; at < count; at += kThreads) {
    const int label = labels[at];
    if (some_position[label] != at) continue;
    const int own = atomicAdd(&taken, 1);
    slot_of[at] = own;
    classes[own] = label;
  }
  team.sync();
  for (int at = team.member; at < count; at += kThreads) {
    const int twin = some_position[labels[at]];
    if (twin != at) slot_of[at] = slot_of[twin];
  }
  return taken;
}

// A block to an item.
__global__ void __launch_bounds__(kThreads)
    labels_kernel(const __grid_constant__ CtcInputs inputs, const __grid_constant__ CtcTargets targets,
                  gpu::ItemArrays arrays, gpu::SlotArrays slot, FrameCounts* counts) {
  const Team team(kThreads);
  const int64_t item = team.row;
  const int64_t frames = inputs.frames_of(item);
  const Range source = locate(team, targets, arrays);
  const bool has_own_row =
      targets.format == LabelFormat::kPadded || targets.format == LabelFormat::kNegativePadded;
  const int64_t row = has_own_row ? item : 0;
  const auto label_at = [&](int64_t column) {
    return targets.values.at(row, targets.format == LabelFormat::kSparse ? arrays.entries[column] : column);
  };
  int32_t* labels = arrays.labels + item * targets.max_labels;

  bool is_bad = frames < 0 || source.size() < 0;
  int64_t count = 0;
  int64_t repeats = 0;
  for (int64_t first = source.begin; first < source.end; first += kThreads) {
    const int64_t column = first + team.member;
    const bool exists = column < source.end;
    const int64_t label = exists ? label_at(column) : 0;
    const bool is_repeat = exists && column > source.begin && label == label_at(column - 1);
    const bool is_kept = exists && !(is_repeat && targets.collapse_repeated);
    is_bad |= exists && (label < 0 || label >= inputs.classes || label == inputs.blank);
    const auto [rank, kept] = team.rank(is_kept);
    if (is_kept && count + rank < targets.max_labels) labels[count + rank] = static_cast<int32_t>(label);
    count += kept;
    repeats += __syncthreads_count(is_kept && is_repeat);
  }
  const int64_t needed = count + (targets.merge_repeated ? repeats : 0);
  is_bad = __syncthreads_or(is_bad) || (needed <= frames && count > targets.max_labels);

  gpu::CtcItem result{is_bad ? ItemStatus::kInvalid : ItemStatus::kInfeasible, 0, 0, 0};
  if (!is_bad && needed <= frames) {
    result = {ItemStatus::kFeasible, static_cast<int32_t>(frames), static_cast<int32_t>(count), 0};
    if (slot.slots > 0) {
      result.slots =
          assign_slots(team, inputs, slot, labels, result.labels, slot.of_label + item * targets.max_labels);
    }
  }
  if (team.member != 0) return;
  arrays.items[item] = result;
  if (counts) counts[item] = is_bad ? FrameCounts{0, 0} : FrameCounts{frames, needed};
}

void launch_labels(const Queue& queue, const CtcInputs& inputs, const CtcTargets& targets,
                   const gpu::ItemArrays& arrays, const gpu::SlotArrays& slot, FrameCounts* counts) {
  if (targets.format == LabelFormat::kSparse) {
    launch(queue, sort_kernel, {1, Team::kLargest}, targets.indices, inputs.batch, arrays);
  } else if (targets.format == LabelFormat::kConcatenated) {
    launch(queue, starts_kernel, {1, kThreads}, targets, inputs.batch, arrays.starts);
  }
  launch(queue, labels_kernel, {inputs.batch, kThreads}, inputs, targets, arrays, slot, counts);
}

}  // namespace

void read_labels(const Queue& queue, const CtcLossProblem& problem, const gpu::LossWorkspace& workspace) {
  launch_labels(queue, problem, problem.targets, workspace, workspace.slot, problem.counts);
}

void read_labels(const Queue& queue, const CtcAlignProblem& problem, const gpu::AlignWorkspace& workspace) {
  launch_labels(queue, problem, problem.targets, workspace, {}, nullptr);
}

}  // namespace seqkern::cuda
