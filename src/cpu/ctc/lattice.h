// What the loss and the alignment share: an item's lattice of frames and states.
//
// Position i of an item with L labels holds two states: label i, and the blank before it. Position L has only
// the last blank. Blanks and labels lie in separate arrays, so that a vector's lanes all follow one rule.
#pragma once

#include "backend/ctc_labels.h"
#include "cpu/ctc/exact.h"
#include "cpu/ctc/frame_buffer.h"

namespace seqkern::cpu::SEQKERN_ISA {

// The recursion goes tile by tile. A tile's states stay in the level 1 cache.
inline constexpr int64_t kTileFrames = 16;
inline constexpr int64_t kTilePositions = 256;

// The lanes of `vector` moved up by one, with the last of `below` coming in.
template <class V>
SEQKERN_HOST_INLINE V shift_up(V below, V vector) {
  return shuffle<[](int lane) { return lane + kLanes<Element<V>> - 1; }>(below, vector, LaneIndices<V>{});
}

// The lanes of `vector` moved down by one, with the first of `above` coming in.
template <class V>
SEQKERN_HOST_INLINE V shift_down(V vector, V above) {
  return shuffle<[](int lane) { return lane + 1; }>(vector, above, LaneIndices<V>{});
}

// An item whose logits are of the kind that Real serves, and whose states are of type State. It only refers
// to its part of the workspace, so that several threads can each have one for the same item.
template <class Real, class State>
class Lattice {
 public:
  using Flag = Element<BitsOf<Vec<State>>>;
  static constexpr int64_t kWidth = kLanes<State>;

  SEQKERN_HOST_INLINE Lattice(const CtcInputs& inputs, const CtcTargets& targets, WorkspaceCarver& carver)
      : inputs_(inputs),
        targets_(targets),
        capacity_(round_up(targets.max_labels + 1, kWidth)),
        item_(carver.take<Item>(1)),
        offsets_(carver.take<int64_t>(capacity_)),
        classes_(carver.take<int32_t>(capacity_)),
        may_skip_(carver.take<Flag>(capacity_)),
        sums_(carver.take<FrameSum<Real>>(inputs.frames)),
        exact_memory_(carver.take<ExactPair<Real>>(exact_rows(inputs.frames), targets.max_labels + 1)) {}

  void read_labels(int64_t item, const LabelSpan& span) const {
    int64_t count = 0;
    int64_t last = -1;
    const auto append = [&](int64_t label) {
      if (count == capacity_) return;  // Only for an infeasible item.
      classes_[count] = static_cast<int32_t>(label);
      offsets_[count] = label * inputs_.logits.class_stride;
      may_skip_[count++] = label != last || !targets_.merge_repeated ? -1 : 0;
      last = label;
    };
    const LabelCounts counts = for_each_label(targets_, span, [&](int64_t, int64_t label) { append(label); });
    while (count < capacity_) append(inputs_.blank);
    const int64_t frames = inputs_.frames_of(item);
    const bool is_feasible = counts.needed_frames <= frames;
    *item_ = {item, is_feasible ? frames : 0, is_feasible ? counts.labels : 0, is_feasible};
  }

  // An infeasible item has no frames and no labels.
  bool is_feasible() const { return item_->is_feasible; }
  int64_t item() const { return item_->index; }
  int64_t frames() const { return item_->frames; }
  int64_t labels() const { return item_->labels; }
  int64_t positions() const { return round_up(labels() + 1, kWidth); }
  int64_t capacity() const { return capacity_; }

  // By position: its label, where that lies in a frame of the logits, and whether a path may come to it
  // straight from the label before.
  const int32_t* classes() const { return classes_; }
  const int64_t* offsets() const { return offsets_; }
  const Flag* may_skip() const { return may_skip_; }

  // The whole vectors around the positions that a path can be in at a frame. States outside that are left
  // stale, and those inside do not depend on them.
  Range band(int64_t frame) const {
    return {round_down(greater(labels() - frames() + frame, 0), kWidth),
            round_up(lesser(frame, labels()) + 1, kWidth)};
  }

  // Finds the frames' sums. With a gradient it writes their softmax to it, or zeros past the item's frames.
  void normalise(Range frames, const FrameBuffer<Real>& buffer) const {
    const int64_t end = clamped(this->frames(), frames.begin, frames.end);
    const int64_t lead = 1 + 256 / (inputs_.classes + 1);  // About a kilobyte ahead.
    for (int64_t frame = frames.begin; frame < end; ++frame) {
      sums_[frame] = buffer.normalise(frame, lesser(frame + lead, this->frames() - 1), item());
    }
    if (buffer.streams()) finish_streaming();
    buffer.fill({end, frames.end}, item(), 0);
  }

  const FrameSum<Real>* sums() const { return sums_; }
  bool takes_softmax() const { return inputs_.normalization == Normalization::kSoftmax; }

  // A score is a logit less its frame's reference and cost. This sums the costs: NaN for an undefined item.
  Real reference(int64_t frame) const { return takes_softmax() ? sums_[frame].top : 0; }
  double cost(Range frames) const {
    const double logarithm = log_of_sums(sums_ + frames.begin, frames.size());
    return takes_softmax() || __builtin_isnan(logarithm) ? logarithm : 0;
  }

  ExactSolver<Real> exact() const {
    return {{inputs_.logits, item(), frames(), labels(), classes_, static_cast<int32_t>(inputs_.blank),
             targets_.merge_repeated, exact_memory_}};
  }

 private:
  struct Item {
    int64_t index;
    int64_t frames;
    int64_t labels;
    bool is_feasible;
  };

  const CtcInputs& inputs_;
  const CtcTargets& targets_;
  int64_t capacity_;
  Item* item_;
  int64_t* offsets_;
  int32_t* classes_;
  Flag* may_skip_;
  FrameSum<Real>* sums_;
  ExactPair<Real>* exact_memory_;
};

}  // namespace seqkern::cpu::SEQKERN_ISA
