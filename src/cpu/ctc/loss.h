// The loss and gradient of one item.
//
// The forward recursion sums the paths into each state, and keeps the share of that sum that has just arrived
// from an earlier state. The way back then needs no logits and no exponents: it starts with all of the
// occupancy in the last states, and hands it back along those shares. It visits only the few positions that
// hold any, and subtracts them from the softmax that the gradient has already been given.
#pragma once

#include "cpu/ctc/lattice.h"
#include "cpu/ctc/likelihood.h"

namespace seqkern::cpu::SEQKERN_ISA {

template <class Real>
class LossSolver {
  using V = Vec<Real>;
  using Sum = Likelihood<Real>;
  using Exponent = typename Sum::Exponent;
  static constexpr int64_t kWidth = kLanes<Real>;
  // Occupancy that may be dropped from a state in each frame.
  static constexpr Real kNegligible = sizeof(Real) == 4 ? 0x1p-44 : 0x1p-80;

  // The states of a vector of positions. The way back keeps its occupancies in the mantissas.
  struct States {
    Sum blank;
    Sum label;
  };
  struct Shares {
    V blank;
    V label;
  };
  // The label below a tile, as it was before a frame.
  struct Edge {
    Real mantissa;
    Exponent exponent;
  };

 public:
  LossSolver(const CtcLossProblem& problem, WorkspaceCarver& carver)
      : problem_(problem),
        lattice_(problem, problem.targets, carver),
        states_(carver.take<States>(lattice_.capacity() / kWidth)),
        edges_(carver.take<Edge>(problem.frames)),
        shares_(carver.take<Shares>(problem.grad ? problem.frames : 0, lattice_.capacity() / kWidth)) {}

  void start(int64_t item, const LabelSpan& span) const {
    lattice_.read_labels(item, span);
    const Sum zero{splat(Real{1}), splat(Sum::kLeast)};
    for (int64_t index = 0; index < lattice_.positions() / kWidth; ++index) states_[index] = {zero, zero};
    states_[0].blank.exponent[0] = 0;
    for (int64_t frame = 0; frame < lattice_.frames(); ++frame) edges_[frame] = {1, Sum::kLeast};
  }

  void normalise(Range frames, const FrameBuffer<Real>& buffer) const { lattice_.normalise(frames, buffer); }

  // Most tiles have no deep logit. From the frame of the first one on, a slower loop takes over.
  template <bool kTakesDeep = false>
  [[gnu::flatten, gnu::noinline]] void advance(Range frames, Range positions) const {
    positions.end = lesser(positions.end, lattice_.positions());
    if (positions.empty()) return;
    for (int64_t frame = frames.begin; frame < lesser(frames.end, lattice_.frames()); ++frame) {
      const Range band = lattice_.band(frame).intersect(positions);
      const Edge edge = edges_[frame];
      const Sum& last = states_[positions.end / kWidth - 1].label;
      edges_[frame] = {last.mantissa[kWidth - 1], last.exponent[kWidth - 1]};
      if (band.empty()) continue;
      const Sum below = band.begin > positions.begin ? states_[band.begin / kWidth - 1].label
                                                     : Sum{splat(edge.mantissa), splat(edge.exponent)};
      if (step<kTakesDeep>(frame, band, below)) [[likely]]
        continue;
      edges_[frame] = edge;
      if constexpr (!kTakesDeep) return advance<true>({frame, frames.end}, positions);
    }
  }

  void finish(const FrameBuffer<Real>& buffer) const {
    const int64_t frames = lattice_.frames();
    const int64_t labels = lattice_.labels();
    Sum total = lane_of(states_[labels / kWidth].blank, labels);
    const Real label_share =
        labels > 0 ? total.add(lane_of(states_[(labels - 1) / kWidth].label, labels - 1))[0] : 0;
    // What stands for zero grows too, by less than two bits a frame.
    const bool is_in_range = total.exponent[0] >= Sum::kLeast + 64 + 2 * frames;
    double loss = lattice_.cost({0, frames});
    if (is_in_range) {
      loss -= __builtin_log(total.mantissa[0]) + total.exponent[0] / kLog2E<double>;
      for (int64_t frame = 0; frame < frames && !lattice_.takes_softmax(); ++frame)
        loss -= lattice_.sums()[frame].top;
    } else if (!__builtin_isnan(loss)) {
      loss -= lattice_.exact().sum_paths([&](int64_t frame) { return lattice_.reference(frame); });
    }
    Real& result = static_cast<Real*>(problem_.loss.data)[lattice_.item() * problem_.loss.stride];
    result = static_cast<Real>(loss);
    if (!(result < kInfinity<Real>)) {
      result = __builtin_isnan(loss) ? kNotANumber<Real> : problem_.impossible_loss;
      buffer.fill({0, frames}, lattice_.item(), __builtin_isnan(loss) ? result : 0);
      return;
    }
    if (lattice_.takes_softmax() && result < 0) result = 0;
    if (!lattice_.is_feasible()) result = problem_.infeasible_loss;
    if (!problem_.grad) return;
    __builtin_memset(buffer.values(), 0, problem_.classes * sizeof(Real));
    with_stored_type<Real>(problem_.grad.dtype, [&]<class Stored>(Stored) {
      is_in_range ? go_back<Stored>(label_share, buffer) : go_back_exactly<Stored>(buffer);
    });
  }

 private:
  static Sum lane_of(const Sum& sums, int64_t position) {
    return {splat(sums.mantissa[position % kWidth]), splat(sums.exponent[position % kWidth])};
  }

  Shares* shares_of(int64_t frame) const { return shares_ + frame * (lattice_.positions() / kWidth); }

  // Takes positions of one tile through a frame. The last lane of `below` is the label before them. Returns
  // false, with nothing done, for a deep logit that it does not take.
  template <bool kTakesDeep>
  bool step(int64_t frame, Range band, Sum below) const {
    const Real top = lattice_.sums()[frame].top;
    const int64_t item = lattice_.item();
    const int64_t count = band.size() / kWidth;
    // Three short loops overlap their iterations better than one long one.
    Real logits[kTilePositions];
    Sum emissions[kTilePositions / kWidth];
    pick_logits<Real>(problem_.logits, frame, item, lattice_.offsets() + band.begin, band.size(), logits);
    const V blank_logit = splat(logit_at<Real>(problem_.logits, frame, item, problem_.blank));
    const auto emission = [top](V logit) {
      return kTakesDeep ? Sum::of_any(logit, top) : Sum::of(logit, top);
    };
    const Sum blank_emission = emission(blank_logit);
    V lowest = blank_logit;
    for (int64_t index = 0; index < count; ++index) {
      const V logit = load(logits + index * kWidth);
      emissions[index] = emission(logit);
      lowest = min(lowest, logit);
    }
    if (!kTakesDeep && any(lowest - top < Sum::kDeep)) return false;

    States* states = states_ + band.begin / kWidth;
    Shares unused[kTilePositions / kWidth];
    Shares* shares = problem_.grad ? shares_of(frame) + band.begin / kWidth : unused;
    const Exponent* may_skip = lattice_.may_skip() + band.begin;
    // Without merging, no path stays in a label.
    const auto most_staying = splat(problem_.targets.merge_repeated ? -Sum::kLeast : Sum::kLeast);
    for (int64_t index = 0; index < count; ++index) {
      const auto [blank, label] = states[index];
      Sum to_blank = blank;
      shares[index].blank =
          to_blank.add({shift_up(below.mantissa, label.mantissa), shift_up(below.exponent, label.exponent)});
      const auto skips = load(may_skip + index * kWidth) < 0;
      Sum to_label{label.mantissa, min(label.exponent, most_staying)};
      shares[index].label = to_label.add(
          {skips ? to_blank.mantissa : blank.mantissa, skips ? to_blank.exponent : blank.exponent});
      states[index] = {to_blank * blank_emission, to_label * emissions[index]};
      below = label;
    }
    return true;
  }

  V& blanks(int64_t index) const { return states_[index].blank.mantissa; }
  V& labels(int64_t index) const { return states_[index].label.mantissa; }

  template <class Stored>
  [[gnu::flatten]] void go_back(Real label_share, const FrameBuffer<Real>& buffer) const {
    const int64_t end = lattice_.labels();
    Range held{greater(end - 1, 0) / kWidth, end / kWidth + 1};  // The vectors that hold any occupancy.
    for (int64_t index = held.begin; index < held.end; ++index) blanks(index) = labels(index) = V{};
    blanks(end / kWidth)[end % kWidth] = 1 - label_share;
    if (end > 0) labels((end - 1) / kWidth)[(end - 1) % kWidth] = label_share;
    const auto is_empty = [&](int64_t index) { return !any(blanks(index) + labels(index) > kNegligible); };
    for (int64_t frame = lattice_.frames() - 1; frame >= 0; --frame) {
      held.end = lesser(held.end, lattice_.band(frame).end / kWidth);
      while (held.size() > 1 && is_empty(held.end - 1)) --held.end;
      while (held.size() > 1 && is_empty(held.begin)) ++held.begin;
      if (buffer.streams()) fetch_gradient(greater(frame - 3, 0), held);
      subtract_occupancy<Stored>(frame, held, buffer.values());
      const V passed_down = hand_back(frame, held);
      if (held.begin == 0 || passed_down[0] <= kNegligible) continue;
      blanks(--held.begin) = V{};
      labels(held.begin) = shift_down(V{}, passed_down);
    }
  }

  template <class Stored>
  void go_back_exactly(const FrameBuffer<Real>& buffer) const {
    lattice_.exact().find_occupancies([&](int64_t frame, const PairOccupancy* pairs) {
      for (int64_t position = 0; position < lattice_.positions(); ++position) {
        const PairOccupancy pair = position <= lattice_.labels() ? pairs[position] : PairOccupancy{};
        blanks(position / kWidth)[position % kWidth] = static_cast<Real>(pair.blank);
        labels(position / kWidth)[position % kWidth] = static_cast<Real>(pair.label);
      }
      subtract_occupancy<Stored>(frame, {0, lattice_.positions() / kWidth}, buffer.values());
    });
  }

  // Turns a frame's occupancy into that of the frame before. Returns what the first vector hands to the
  // labels before its own.
  V hand_back(int64_t frame, Range held) const {
    const Shares* shares = shares_of(frame);
    V above{};
    for (int64_t index = held.end - 1; index >= held.begin; --index) {
      const auto skips = load(lattice_.may_skip() + index * kWidth) < 0;
      const V arrived = labels(index) * shares[index].label;
      const V through_blank = blanks(index) + (skips ? arrived : V{});
      const V from_label = through_blank * shares[index].blank;
      blanks(index) = through_blank - from_label + (skips ? V{} : arrived);
      labels(index) = labels(index) - arrived + shift_down(from_label, above);
      above = from_label;
    }
    return above;
  }

  // A gradient that was streamed is in no cache. The labels that hold any occupancy change only slowly.
  SEQKERN_HOST_INLINE void fetch_gradient(int64_t frame, Range held) const {
    const Real* grad = static_cast<Real*>(problem_.grad.data) + problem_.grad.offset(frame, lattice_.item());
    for (int64_t position = held.begin * kWidth; position < held.end * kWidth; ++position) {
      __builtin_prefetch(grad + lattice_.classes()[position]);
    }
  }

  // `by_class` is all zeros, before and after.
  template <class Stored>
  void subtract_occupancy(int64_t frame, Range held, Real* by_class) const {
    V in_blanks{};
    V in_labels{};
    for (int64_t index = held.begin; index < held.end; ++index) {
      in_blanks += blanks(index);
      in_labels += labels(index);
    }
    // The total would be 1 but for rounding, which must not add up over the frames.
    const Real scale = 1 / sum_of_lanes(in_blanks + in_labels);
    const int32_t* classes = lattice_.classes();
    const auto for_each_class = [&](auto visit) {
      visit(problem_.blank, sum_of_lanes(in_blanks) * scale);
      for (int64_t index = held.begin; index < held.end; ++index) {
        const V occupancy = labels(index) * scale;
        unroll<kWidth>([&](int lane) { visit(classes[index * kWidth + lane], occupancy[lane]); });
      }
    };
    const int64_t stride = problem_.grad.class_stride;
    Stored* grad = static_cast<Stored*>(problem_.grad.data) + problem_.grad.offset(frame, lattice_.item());
    if constexpr (sizeof(Stored) > 2) {
      for_each_class([&](int64_t index, Real occupancy) { grad[index * stride] -= occupancy; });
    } else {
      // The softmax that was written is too coarse to subtract from.
      const auto* logits =
          static_cast<const Stored*>(problem_.logits.data) + problem_.logits.offset(frame, lattice_.item());
      const FrameSum<Real> sum = lattice_.sums()[frame];
      const auto inverse = static_cast<Real>(1 / sum.sum);
      for_each_class([&](int64_t index, Real occupancy) { by_class[index] += occupancy; });
      for_each_class([&](int64_t index, Real /*occupancy*/) {
        if (by_class[index] > kNegligible) {
          const Real below = logits[index * problem_.logits.class_stride] - sum.top;
          grad[index * stride] = Stored(exp2(splat(below * kLog2E<Real>))[0] * inverse - by_class[index]);
        }
        by_class[index] = 0;
      });
    }
  }

  const CtcLossProblem& problem_;
  Lattice<Real, Real> lattice_;
  States* states_;
  Edge* edges_;
  Shares* shares_;
};

}  // namespace seqkern::cpu::SEQKERN_ISA
