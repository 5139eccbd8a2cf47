// CTC's passes over all classes of a frame.
#pragma once

#include "backend/workspace.h"
#include "cpu/ctc/frames.h"
#include "cpu/simd/powers.h"
#include "cpu/simd/shuffle.h"
#include "cpu/simd/stream.h"

namespace seqkern::cpu::SEQKERN_ISA {

// One thread's way through frames, with room for a copy of one.
template <class Real>
class FrameBuffer {
  using V = Vec<Real>;
  static constexpr int64_t kWidth = kLanes<Real>;
  static constexpr int kBatch = 4;

 public:
  FrameBuffer(const CtcInputs& inputs, WorkspaceCarver& carver, const FramesView& grad = {})
      : logits_(inputs.logits),
        grad_(grad),
        classes_(inputs.classes),
        normalization_(inputs.normalization),
        streams_(is_direct() && is_worth_streaming(inputs)),
        values_(carver.take<Real>(classes_ + kWidth)) {}

  FrameBuffer(const CtcLossProblem& problem, WorkspaceCarver& carver)
      : FrameBuffer(problem, carver, problem.grad) {}

  Real* values() const { return values_; }
  bool streams() const { return streams_; }

  // The first class with the greatest logit, or with NaN.
  [[gnu::flatten]] int64_t likeliest(int64_t frame, int64_t item) const {
    int64_t index = 0;
    with_logits(frame, item, [&](const auto* row, int64_t count) {
      BitsOf<V> has_nan{};
      const Real largest = largest_of(row, count, [&](V logits) { has_nan |= is_nan(logits); });
      const Real top = any(has_nan) ? kNotANumber<Real> : largest;
      const auto matches = [top](auto logits) { return (logits == top) | is_nan(logits); };
      while (index + kWidth <= count && !any(matches(load_as<Real>(row + index)))) index += kWidth;
      while (!matches(static_cast<Real>(row[index]))) ++index;
    });
    return index;
  }

  // Writes the frame's softmax to the gradient, if there is one. Meanwhile it fetches the memory of a later
  // frame, on both sides: that lies a whole batch further on, where the hardware does not look.
  [[gnu::flatten]] FrameSum<Real> normalise(int64_t frame, int64_t later_frame, int64_t item) const {
    Real* direct = is_direct() ? static_cast<Real*>(grad_.data) + grad_.offset(frame, item) : nullptr;
    Real* powers = direct && !streams_ ? direct : values_;
    const char* source = address_of(logits_, later_frame, item);
    const Later later{source, grad_ && !streams_ ? address_of(grad_, later_frame, item) : source};

    FrameSum<Real> found{};
    with_logits(frame, item, [&](const auto* row, int64_t count) {
      found.top = largest_of(row, count, [](V /*logits*/) {});
      // Scores that are taken as they are may all be -inf.
      if (normalization_ == Normalization::kNone && found.top == -kInfinity<Real>) [[unlikely]]
        found.top = 0;
      for (int64_t first = 0, end = 0; first < count; first = end) {
        end = count - first < 2 * kRun ? count : first + kRun;
        found.sum += exponentiate(row, {first, end}, found.top, powers, later);
      }
    });
    if (normalization_ != Normalization::kSoftmax) [[unlikely]]
      found.sum = sum_without_softmax(found);
    const auto factor = static_cast<Real>(1 / found.sum);
    const auto softmax_at = [=](int64_t index) { return load(powers + index) * factor; };
    if (streams_) {
      stream_elements(direct, classes_, softmax_at);
    } else if (grad_) {
      write(frame, item, softmax_at);
    }
    return found;
  }

  // Sets frames of the gradient, if there is one.
  void fill(Range frames, int64_t item, Real value) const {
    for (int64_t frame = frames.begin; grad_ && frame < frames.end; ++frame) {
      write(frame, item, [value](int64_t /*index*/) { return splat(value); });
    }
  }

 private:
  // Sums in Real end after about this many terms, which bounds their rounding error.
  static constexpr int64_t kRun = 128 * kWidth;
  static constexpr DType kRealType = sizeof(Real) == 4 ? DType::kF32 : DType::kF64;

  // Whether the exponentials can wait for their sum in the gradient itself. They must need no conversion, and
  // a narrow frame shares its cache lines with other threads' items.
  bool is_direct() const {
    return grad_ && grad_.dtype == kRealType && grad_.class_stride == 1 && classes_ >= 256;
  }

  // The way back fetches the labels' cache lines again, so they must be few of a frame's.
  static bool is_worth_streaming(const CtcInputs& inputs) {
    return inputs.classes >= 4096 &&
           inputs.frames * inputs.batch > kCacheBytes / (2 * int64_t{sizeof(Real)} * inputs.classes);
  }

  [[gnu::noinline]] double sum_without_softmax(FrameSum<Real> found) const {
    if (normalization_ == Normalization::kNone) return found.sum + kInfinity<double>;
    const bool is_off = __builtin_fabs(found.top + __builtin_log(found.sum)) > kCtcLogSumTolerance;
    return is_off ? kNotANumber<double> : found.sum;
  }

  // A later frame of both tensors.
  struct Later {
    const char* source;
    const char* target;

    // Not a lambda: GCC takes a function that only prefetches to have no effect, unless it must be inlined.
    SEQKERN_HOST_INLINE void fetch(int64_t offset) const {
      __builtin_prefetch(source + offset, 0, 2);
      __builtin_prefetch(target + offset, 0, 2);
    }
  };

  template <class Void>
  static const char* address_of(const BasicFramesView<Void>& view, int64_t frame, int64_t item) {
    return static_cast<const char*>(view.data) + view.offset(frame, item) * size_of(view.dtype);
  }

  // Calls body(row, count) with at least a vector of logits side by side: the frame's own, or a padded copy.
  template <class Body>
  SEQKERN_HOST_INLINE void with_logits(int64_t frame, int64_t item, Body body) const {
    const bool is_copied = logits_.class_stride != 1 || classes_ < kWidth;
    if (is_copied) {
      store(values_, splat(-kInfinity<Real>));
      with_frame<Real>(logits_, frame, item, [&](const auto* row) {
        for (int64_t index = 0; index < classes_; ++index) values_[index] = row[index * logits_.class_stride];
      });
    }
    const ConstFramesView copy{.data = values_, .dtype = kRealType};
    with_frame<Real>(is_copied ? copy : logits_, frame, item,
                     [&](const auto* row) { body(row, greater(classes_, kWidth)); });
  }

  // Also shows every logit to visit(vector). It may overlook NaN.
  template <class Stored, class Visit>
  SEQKERN_HOST_INLINE static Real largest_of(const Stored* row, int64_t count, Visit visit) {
    const auto at = [&](int64_t index) {
      const V logits = load_as<Real>(row + index);
      visit(logits);
      return logits;
    };
    V top = at(count - kWidth);
    int64_t index = 0;
    for (; index + kBatch * kWidth <= count; index += kBatch * kWidth) {
      top = max(top,
                max(max(at(index), at(index + kWidth)), max(at(index + 2 * kWidth), at(index + 3 * kWidth))));
    }
    for (; index + kWidth < count; index += kWidth) top = max(top, at(index));
    return max_of_lanes(top);
  }

  // Stores exp(logit - top) for at least a vector of classes, perhaps in place, and returns their sum.
  template <class Stored>
  [[gnu::noinline, gnu::flatten]] static double exponentiate(const Stored* row, Range classes, Real top,
                                                             Real* powers, Later later) {
    const Powers<Real> exponential(kLog2E<Real>);
    const auto power_at = [&](int64_t index) { return exponential.of(load_as<Real>(row + index) - top); };
    // The last vector may overlap the one before it.
    const int64_t last = classes.end - kWidth;
    const V last_power = power_at(last);
    const auto is_new = lane_numbers<Real>() >= static_cast<Real>(-classes.size() & (kWidth - 1));
    V sums = is_new ? last_power : V{};
    const auto keep = [&](int64_t index) {
      const V power = power_at(index);
      store(powers + index, power);
      return power;
    };
    int64_t index = classes.begin;
    for (; index + (kBatch - 1) * kWidth < last; index += kBatch * kWidth) {
#pragma GCC unroll 4
      for (int64_t k = 0; k < kBatch * kWidth; k += 64 / sizeof(Stored))
        later.fetch((index + k) * sizeof(Stored));
      V batch{};
      unroll<kBatch>([&](int k) { batch = k == 0 ? keep(index) : batch + keep(index + k * kWidth); });
      sums += batch;
    }
    for (; index < last; index += kWidth) {
      later.fetch(index * sizeof(Stored));
      sums += keep(index);
    }
    later.fetch(last * sizeof(Stored));
    store(powers + last, last_power);
    const Real sum = sum_of_lanes(sums);
    if (!(sum >= 1 && sum < 2)) return sum;

    // A confident frame's loss consists of the small terms, which were rounded away beside its 1.
    BitsOf<V> ones = is_new & (last_power == 1);
    sums = is_new & ~ones ? last_power : V{};
    for (index = classes.begin; index < last; index += kWidth) {
      const V power = load(powers + index);
      ones |= power == 1;
      sums += power == 1 ? V{} : power;
    }
    return double{sum_of_lanes(sums)} + (any(ones) ? 1 : 0);
  }

  // vector_at may read what is being overwritten.
  template <class VectorAt>
  SEQKERN_HOST_INLINE void write(int64_t frame, int64_t item, VectorAt vector_at) const {
    with_frame<Real>(grad_, frame, item, [&, classes = classes_]<class Stored>(Stored* row) {
      if (grad_.class_stride != 1 || classes < kWidth) {
        return write_elements<Real>(row, grad_.class_stride, classes, vector_at);
      }
      const int64_t last = classes - kWidth;
      const V last_vector = vector_at(last);
#pragma GCC unroll 2
      for (int64_t index = 0; index < last; index += kWidth) store_as(row + index, vector_at(index));
      store_as(row + last, last_vector);
    });
  }

  ConstFramesView logits_;
  FramesView grad_;
  int64_t classes_;
  Normalization normalization_;
  bool streams_;  // Whether the gradient goes past the caches.
  Real* values_;
};

}  // namespace seqkern::cpu::SEQKERN_ISA
