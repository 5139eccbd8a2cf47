// The best path of one item.
//
// The recursion keeps its states only at checkpoints. A path moves by at most one position a frame, so
// between two checkpoints it stays in a small triangle below its later end. The way back computes that again.
#pragma once

#include "cpu/ctc/lattice.h"

namespace seqkern::cpu::SEQKERN_ISA {

template <class Real>
class AlignSolver {
  static constexpr int64_t kWidth = kLanes<double>;
  static constexpr double kNever = -kInfinity<double>;

  // The best scores of a vector of positions.
  struct States {
    F64 blank;
    F64 label;
  };
  struct State {
    int64_t position;
    bool is_label;
  };

 public:
  AlignSolver(const CtcAlignProblem& problem, WorkspaceCarver& carver)
      : problem_(problem),
        lattice_(problem, problem.targets, carver),
        vectors_(lattice_.capacity() / kWidth),
        // This makes the checkpoints and the triangle's rows together smallest.
        interval_(
            round_up(1 + static_cast<int64_t>(__builtin_cbrt(0.5 * problem.frames * lattice_.capacity())),
                     kTileFrames)),
        row_vectors_(lesser(interval_ / kWidth + 2, vectors_)),
        states_(carver.take<States>(vectors_)),
        edges_(carver.take<double>(problem.frames)),
        checkpoints_(carver.take<States>(ceil_div(problem.frames, interval_), vectors_)),
        rows_(carver.take<States>(interval_, row_vectors_)) {}

  void start(int64_t item, const LabelSpan& span) const {
    lattice_.read_labels(item, span);
    for (int64_t index = 0; index < vectors_; ++index) states_[index] = {splat(kNever), splat(kNever)};
    states_[0].blank[0] = 0;
    for (int64_t frame = 0; frame < lattice_.frames(); ++frame) edges_[frame] = kNever;
  }

  void normalise(Range frames, const FrameBuffer<Real>& buffer) const { lattice_.normalise(frames, buffer); }

  void advance(Range frames, Range positions) const {
    positions.end = lesser(positions.end, lattice_.positions());
    if (positions.empty()) return;
    if (frames.begin % interval_ == 0) {
      States* checkpoint = checkpoints_ + frames.begin / interval_ * vectors_;
      for (int64_t index = positions.begin / kWidth; index < positions.end / kWidth; ++index) {
        checkpoint[index] = states_[index];
      }
    }
    for (int64_t frame = frames.begin; frame < lesser(frames.end, lattice_.frames()); ++frame) {
      const Range band = lattice_.band(frame).intersect(positions);
      const double edge = edges_[frame];
      edges_[frame] = score_of(states_, {positions.end - 1, true});
      if (band.empty()) continue;
      States* states = states_ + band.begin / kWidth;
      step(frame, band, band.begin > positions.begin ? states[-1].label : splat(edge), states, states);
    }
  }

  void finish(const FrameBuffer<Real>& /*buffer*/) const {
    const int64_t item = lattice_.item();
    const int64_t frames = lattice_.frames();
    const double cost = lattice_.cost({0, frames});
    const bool has_path = lattice_.is_feasible() && !__builtin_isnan(cost) && find_path();
    const int64_t traced = has_path ? frames : 0;
    const auto above_reference = [&](int64_t frame) {
      const double logit = logit_at<Real>(problem_.logits, frame, item, problem_.path.at(item, frame));
      return logit - lattice_.reference(frame);
    };
    double score = (has_path ? 0 : kNever) - cost;
    for (int64_t frame = 0; frame < traced; ++frame) score += above_reference(frame);
    for (int64_t frame = traced; frame < problem_.frames; ++frame) problem_.path.at(item, frame) = -1;
    static_cast<Real*>(problem_.score.data)[item * problem_.score.stride] = static_cast<Real>(score);
    for (int64_t frame = 0; problem_.frame_scores.data && frame < problem_.frames; ++frame) {
      const double share = frame < traced ? above_reference(frame) - lattice_.cost({frame, frame + 1})
                           : has_path     ? 0
                                          : score;
      problem_.frame_scores.at<Real>(item, frame) = static_cast<Real>(share);
    }
  }

 private:
  // Writes the path, if there is one.
  bool find_path() const {
    const int64_t frames = lattice_.frames();
    State state = better(states_, {lattice_.labels(), false}, {lattice_.labels() - 1, true});
    if (score_of(states_, state) < -kDeepestPath) {
      return lattice_.exact().find_best_path(
          [&](int64_t frame, int32_t of_class) { problem_.path.at(lattice_.item(), frame) = of_class; });
    }
    for (int64_t first = (ceil_div(frames, interval_) - 1) * interval_; first >= 0; first -= interval_) {
      state = trace_back({first, lesser(first + interval_, frames)}, state);
    }
    return true;
  }

  static double score_of(const States* row, State state) {
    const States& states = row[state.position / kWidth];
    // Not one subscript on a conditional: under its sanitizers, GCC 12 then reads an uninitialised temporary.
    const auto lane = state.position % kWidth;
    return state.is_label ? states.label[lane] : states.blank[lane];
  }

  static State better(const States* row, State first, State second) {
    return second.position >= 0 && score_of(row, second) > score_of(row, first) ? second : first;
  }

  // Takes positions through a frame, perhaps in place. The last lane of `below` is the label before them.
  [[gnu::flatten]] void step(int64_t frame, Range band, F64 below, const States* before,
                             States* after) const {
    // A frame that is masked as a whole would otherwise round away all later differences.
    const double top = lattice_.sums()[frame].top;
    const F64 blank_logit =
        splat<double>(logit_at<Real>(problem_.logits, frame, lattice_.item(), problem_.blank) - top);
    for (int64_t first = band.begin; first < band.end; first += kTilePositions) {
      const int64_t count = lesser(kTilePositions, band.end - first);
      const auto* may_skip = lattice_.may_skip() + first;
      double logits[kTilePositions];
      pick_logits<Real>(problem_.logits, frame, lattice_.item(), lattice_.offsets() + first, count, logits);
      for (int64_t index = 0; index < count; index += kWidth) {
        // One by one: GCC copies a whole struct in halves of a vector, and the loads after that stall.
        const F64 blank = before->blank;
        const F64 label = before++->label;
        const F64 to_blank = max(blank, shift_up(below, label));
        const F64 to_label = max(label, load(may_skip + index) < 0 ? to_blank : blank);
        *after++ = {to_blank + blank_logit, to_label + (load(logits + index) - top)};
        below = label;
      }
    }
  }

  // Writes the path in the frames between two checkpoints, given its state in the last of them. Returns its
  // state before the first.
  State trace_back(Range frames, State state) const {
    // Row r has the states before frame frames.begin + r, from the position `base` on.
    const auto lowest = [&, end = state.position](int64_t row) {
      return round_down(greater(end - (frames.size() - row), 0), kWidth);
    };
    const int64_t base = lowest(0);
    const int64_t end = round_up(state.position + 1, kWidth);
    const auto row_at = [&](int64_t row) {
      return row == 0 ? checkpoints_ + frames.begin / interval_ * vectors_ + base / kWidth
                      : rows_ + row * row_vectors_;
    };
    for (int64_t row = 1; row < frames.size(); ++row) {
      const int64_t first = (lowest(row) - base) / kWidth;
      const States* before = row_at(row - 1) + first;
      step(frames.begin + row - 1, {lowest(row), end},
           lowest(row) > lowest(row - 1) ? before[-1].label : splat(kNever), before, row_at(row) + first);
    }
    state.position -= base;
    for (int64_t row = frames.size() - 1; row >= 0; --row) {
      const auto [position, is_label] = state;
      problem_.path.at(lattice_.item(), frames.begin + row) =
          is_label ? lattice_.classes()[base + position] : static_cast<int32_t>(problem_.blank);
      if (is_label) state = better(row_at(row), state, {position, false});
      if (!is_label || lattice_.may_skip()[base + position])
        state = better(row_at(row), state, {position - 1, true});
    }
    return {base + state.position, state.is_label};
  }

  const CtcAlignProblem& problem_;
  Lattice<Real, double> lattice_;
  int64_t vectors_;
  int64_t interval_;  // Frames from one checkpoint to the next.
  int64_t row_vectors_;
  States* states_;
  double* edges_;  // By frame: the label below a tile, as it was before that frame.
  States* checkpoints_;
  States* rows_;
};

}  // namespace seqkern::cpu::SEQKERN_ISA
