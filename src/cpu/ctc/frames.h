// A frame of one item: where its logits lie, and their normaliser.
#pragma once

#include "backend/ctc_problem.h"
#include "cpu/simd/convert.h"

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
SEQKERN_HOST_INLINE Real logit_at(const ConstFramesView& logits, int64_t frame, int64_t item, int64_t index) {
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
  double sum;  // NaN for a frame that makes its item undefined, and else +inf if no softmax is wanted.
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

}  // namespace seqkern::cpu::SEQKERN_ISA
