// CTC's passes over the logits and their gradient, one frame of one item at a time.
#pragma once

#include "backend/ctc_problem.h"
#include "backend/workspace.h"
#include "cpu/simd/convert.h"
#include "cpu/simd/math.h"
#include "cpu/simd/shuffle.h"

namespace seqkern::cpu::SEQKERN_ISA {

// Calls body(row) with a typed pointer to a frame's first class.
template <class Real, class Void, class Body>
SEQKERN_HOST_INLINE void with_frame(const BasicFramesView<Void>& view, int64_t frame, int64_t item,
                                    Body body) {
  with_stored_type<Real>(view.dtype, [&]<class Stored>(Stored) {
    using Target = std::conditional_t<std::is_const_v<Void>, const Stored, Stored>;
    body(static_cast<Target*>(view.data) + view.offset(frame, item));
  });
}

template <class Real>
Real logit_at(const ConstFramesView& logits, int64_t frame, int64_t item, int64_t index) {
  Real logit = 0;
  with_frame<Real>(logits, frame, item, [&](const auto* row) { logit = row[index * logits.class_stride]; });
  return logit;
}

// The logits of the classes at `offsets`, which are a whole number of vectors of T.
template <class Real, class T>
SEQKERN_HOST_INLINE void pick_logits(const ConstFramesView& logits, int64_t frame, int64_t item,
                                     const int64_t* offsets, int64_t count, T* picked) {
  with_frame<Real>(logits, frame, item, [&]<class Stored>(const Stored* row) {
    for (int64_t first = 0; first < count; first += kLanes<T>) {
      if constexpr (sizeof(Stored) > 2) {
        unroll<kLanes<T>>([&](int lane) { picked[first + lane] = row[offsets[first + lane]]; });
      } else {
        Stored lanes[kLanes<float>] = {};
        unroll<kLanes<T>>([&](int lane) { lanes[lane] = row[offsets[first + lane]]; });
        const F32 floats = load_as<float>(lanes);
        unroll<kLanes<T>>([&](int lane) { picked[first + lane] = floats[lane]; });
      }
    }
  });
}

// Softmax is exp(logit - top) / sum.
template <class Real>
struct FrameSum {
  Real top;
  double sum;  // NaN for a frame without a softmax.
};

// The sum of the logarithms of the frames' sums.
template <class Real>
double log_of_sums(const FrameSum<Real>* sums, int64_t frames) {
  double logarithm = 0;
  double product = 1;
  for (int64_t frame = 0; frame < frames; ++frame) {
    product *= sums[frame].sum;
    if (product < 0x1p900) continue;
    logarithm += __builtin_log(product);
    product = 1;
  }
  return logarithm + __builtin_log(product);
}

// One thread's copy of a frame.
template <class Real>
class FrameBuffer {
  using V = Vec<Real>;
  static constexpr int64_t kWidth = kLanes<Real>;
  static constexpr int64_t kPair = 2 * kWidth;

 public:
  FrameBuffer(const CtcInputs& inputs, WorkspaceCarver& carver)
      : logits_(inputs.logits), classes_(inputs.classes), values_(carver.take<Real>(classes_ + kPair)) {}

  Real* values() const { return values_; }

  // Reads a frame, and returns its greatest logit, or NaN if it has one.
  [[gnu::flatten]] Real read(int64_t frame, int64_t item) const {
    Real* values = values_;
    const int64_t classes = classes_;
    V tops[2] = {splat(-kInfinity<Real>), splat(-kInfinity<Real>)};
    BitsOf<V> has_nan{};
    const auto keep = [&](int64_t index, V logits, V& top) {
      store(values + index, logits);
      top = max(top, logits);
      has_nan |= is_nan(logits);
    };
    unroll<2>([&](int half) { store(values + classes + half * kWidth, tops[0]); });
    with_frame<Real>(logits_, frame, item, [&](const auto* row) {
      const int64_t stride = logits_.class_stride;
      int64_t index = 0;
      if (stride != 1 || classes < kWidth) {
        for (; index < classes; ++index) values[index] = row[index * stride];
        for (index = 0; index < classes; index += kWidth) keep(index, load(values + index), tops[0]);
        return;
      }
      for (; index + kPair <= classes; index += kPair) {
        unroll<2>([&](int half) {
          keep(index + half * kWidth, load_as<Real>(row + index + half * kWidth), tops[half]);
        });
      }
      for (; index < classes; index += kWidth) {
        const int64_t first = lesser(index, classes - kWidth);  // The last vector overlaps the one before.
        keep(first, load_as<Real>(row + first), tops[0]);
      }
    });
    return any(has_nan) ? kNotANumber<Real> : max_of_lanes(max(tops[0], tops[1]));
  }

  // The first class of the frame that was read whose logit is `top`.
  int64_t find(Real top) const {
    const auto matches = [top](auto logits) { return (logits == top) | is_nan(logits); };
    int64_t index = 0;
    while (!any(matches(load(values_ + index)))) index += kWidth;
    while (!matches(values_[index])) ++index;
    return index;
  }

  // Turns the frame that was read into exp(logit - top). Meanwhile it fetches the memory of a later frame, on
  // both sides: that lies a whole batch further on, where the hardware does not look.
  FrameSum<Real> exponentiate(Real top, int64_t later_frame, int64_t item, const FramesView& grad) const {
    const int64_t size = size_of_element();
    const char* source = static_cast<const char*>(logits_.data) + logits_.offset(later_frame, item) * size;
    const char* target =
        grad ? static_cast<char*>(grad.data) + grad.offset(later_frame, item) * size : source;
    Real* values = values_;
    // The ones are counted apart. Beside them the small terms of a confident frame would be rounded away, and
    // its loss consists of those.
    auto ones = V{} != V{};
    double sum = 0;
    constexpr int64_t kRun = 256 * kWidth;  // Bounds the rounding error of a sum in Real.
    for (int64_t first = 0; first < classes_; first += kRun) {
      const int64_t end = lesser(first + kRun, classes_);
      V rest{};
      for (int64_t index = first; index < end; index += kPair) {
        for (int64_t line = 0; line < int64_t{2} * kVectorBytes; line += 64) {
          __builtin_prefetch(source + index * size + line, 0);
          __builtin_prefetch(target + index * size + line, 1);
        }
        unroll<2>([&](int half) {
          const V below = load(values + index + half * kWidth) - top;
          const V power = exp2(below * kLog2E<Real>);
          store(values + index + half * kWidth, power);
          const auto is_one = below == 0;
          ones -= is_one;
          rest += bits_as<V>(bits_as<decltype(ones)>(power) & ~is_one);
        });
      }
      sum += sum_of_lanes(rest);
    }
    return {top, sum + static_cast<double>(sum_of_lanes(ones))};
  }

  // Writes the values times `factor`.
  void write(const FramesView& grad, int64_t frame, int64_t item, Real factor) const {
    write(grad, frame, item,
          [values = values_, factor](int64_t index) { return load(values + index) * factor; });
  }

  void fill(const FramesView& grad, Range frames, int64_t item, Real value) const {
    for (int64_t frame = frames.begin; frame < frames.end; ++frame) {
      write(grad, frame, item, [value](int64_t /*index*/) { return splat(value); });
    }
  }

 private:
  int64_t size_of_element() const { return logits_.dtype >= DType::kF32 ? sizeof(Real) : 2; }

  template <class VectorAt>
  SEQKERN_HOST_INLINE void write(const FramesView& grad, int64_t frame, int64_t item,
                                 VectorAt vector_at) const {
    with_frame<Real>(grad, frame, item, [&, classes = classes_]<class Stored>(Stored* row) {
      const int64_t stride = grad.class_stride;
      if (stride == 1 && classes >= kWidth) {
        const int64_t last = classes - kWidth;
        for (int64_t index = 0; index < last; index += kWidth) store_as(row + index, vector_at(index));
        return store_as(row + last, vector_at(last));
      }
      write_elements<Real>(row, stride, classes, vector_at);
    });
  }

  ConstFramesView logits_;
  int64_t classes_;
  Real* values_;
};

}  // namespace seqkern::cpu::SEQKERN_ISA
