// CTC as back ends receive it.
//
// The batch is never empty, but frames, classes and any item's frames or labels may be 0. Frames, classes and
// batch are below 2^30. Every element of every result is written.
//
// An item is *invalid* if one of its values breaks a rule below. That can happen only where a device holds
// some of the labels and lengths: otherwise they have been checked. In that mixed case the ones on the host
// may be bad too. An invalid item must cause no access out of bounds.
//
// An item is *undefined* if it is valid and feasible, and one of its own frames holds NaN or +inf, or breaks
// the rule of its Normalization.
#pragma once

#include <cstdint>

#include "core/inline.h"
#include "core/views.h"
#include "seqkern/ctc.h"

namespace seqkern {

// A small argument of any integer type. A vector is one row. One on the host is sent over to a device.
struct IntegerTable {
  VectorView elements;  // Its stride is 1, and its data null if the argument is absent.
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t row_stride = 0;
  int64_t column_stride = 0;

  SEQKERN_INLINE explicit operator bool() const { return static_cast<bool>(elements); }
  SEQKERN_INLINE int64_t at(int64_t row, int64_t column) const {
    return elements.integer(row * row_stride + column * column_stride);
  }
  SEQKERN_INLINE int64_t operator[](int64_t column) const { return at(0, column); }
};

// A (frame, item, class) tensor with any strides, in elements.
template <class Void>
struct BasicFramesView {
  Void* data = nullptr;
  DType dtype = DType::kF32;
  int64_t frame_stride = 0;
  int64_t item_stride = 0;
  int64_t class_stride = 0;  // 1 if there is a single class.

  SEQKERN_INLINE explicit operator bool() const { return data != nullptr; }
  SEQKERN_INLINE int64_t offset(int64_t frame, int64_t item) const {
    return frame * frame_stride + item * item_stride;
  }
};

using FramesView = BasicFramesView<void>;
using ConstFramesView = BasicFramesView<const void>;

// One value per item, of the logits' accumulator type unless `Value` says otherwise.
template <class Value = void>
struct PerItem {
  Value* data = nullptr;
  int64_t stride = 0;
};

// An (item, frame) result, of the logits' accumulator type unless `Value` says otherwise.
template <class Value = void>
struct PerFrame {
  Value* data = nullptr;
  int64_t item_stride = 0;
  int64_t frame_stride = 0;

  template <class Stored = Value>
  SEQKERN_INLINE Stored& at(int64_t item, int64_t frame) const {
    return static_cast<Stored*>(data)[item * item_stride + frame * frame_stride];
  }
};

using ClassesView = PerFrame<int32_t>;

// How a frame's logits become its scores.
enum class Normalization : uint8_t {
  kSoftmax,  // By log-softmax. They may not all be -inf.
  kNone,     // As they are. The gradient then has no softmax in it.
  kChecked   // As they are. Their log-sum-exp must be within kCtcLogSumTolerance of 0.
};

struct CtcInputs {
  int64_t frames;
  int64_t batch;
  int64_t classes;
  int64_t blank;  // In [0, classes), or 0 without classes.
  ConstFramesView logits;
  IntegerTable input_lengths;  // Optional.
  Normalization normalization = Normalization::kSoftmax;

  // The item's own frames, or -1 if its length makes it invalid. The frames after them may hold anything.
  SEQKERN_INLINE int64_t frames_of(int64_t item) const {
    const int64_t length = input_lengths ? input_lengths[item] : frames;
    if (length < 0 || length > frames) return -1;
    return classes > 0 ? length : 0;
  }
};

enum class LabelFormat : uint8_t {
  // `values` has a row per item, and `lengths` are in [0, columns].
  kPadded,
  // `values` has a row per item. The labels end at the first negative value, and all after it are negative.
  kNegativePadded,
  // `values` is one row. A length that is negative or runs past its end invalidates the items from there on.
  kConcatenated,
  // `values` is one row, and `indices` has an (item, position) row for each, in any order. All is invalid
  // unless every item is in [0, batch), and one with n entries has each position in [0, n).
  kSparse
};

// A label is in [0, classes) and is not the blank.
struct CtcTargets {
  LabelFormat format;
  IntegerTable values;
  IntegerTable lengths;  // Of kPadded and kConcatenated.
  IntegerTable indices;  // Of kSparse.
  bool collapse_repeated;
  bool merge_repeated;
  // At most `frames`. The labels of a feasible item, after collapsing, are no more than this, or it is
  // invalid. An infeasible item may have any number.
  int64_t max_labels;
};

// An item is infeasible if it has fewer frames than it needs: its labels, after collapsing, plus when merging
// its adjacent equal pairs.
struct FrameCounts {
  int64_t frames;
  int64_t needed;
};

//   item                         loss                   gradient
//   invalid                      NaN                    NaN in all frames
//   infeasible                   infeasible_loss        0
//   undefined                    NaN                    NaN in its own frames, then 0
//   no path of probability > 0   impossible_loss        0
//   no frames and no labels      0                      0
//   any other                    -log(likelihood)       softmax - occupancy in its own frames, then 0
//
// A loss that overflows its type counts as probability zero.
struct CtcLossProblem : CtcInputs {
  CtcTargets targets;
  float infeasible_loss;  // NaN, 0 or +inf.
  float impossible_loss;  // 0 or +inf.
  PerItem<> loss;
  FramesView grad;  // Optional.
  // Null, or `batch` of them on the device, for the operator to read afterwards and report an infeasible
  // item. An invalid item's are {0, 0}. Whether it is null may change from run to run of one kernel.
  FrameCounts* counts = nullptr;
};

// So that all back ends break ties alike, they sum the logits, less their frame's greatest, in f64:
//   best[t][s] = max(best[t-1][s], best[t-1][s-1], best[t-1][s-2] where allowed) + logit[t][class of s].
// A later candidate wins only if it is greater. The path ends in the last blank, unless the last label's
// state is greater. Its score is the sum of its frames' scores. A path below kDeepestPath is found again,
// with exact sums.
//
// The path is all -1 for an item that is invalid or undefined (score NaN), and for one that is infeasible or
// has no path of probability > 0 (score -inf). No frames and no labels score 0. The frames' scores are 0
// past the end of a path, and all equal the score where there is none.
struct CtcAlignProblem : CtcInputs {
  CtcTargets targets;  // Merging, and not collapsing.
  ClassesView path;
  PerItem<> score;
  PerFrame<> frame_scores;  // Optional.
};

// A frame's class is the first of its greatest logits, and NaN is greater than any number. An invalid item
// has labels and a length of -1.
struct CtcDecodeProblem : CtcInputs {
  bool merge_repeated;
  ClassesView labels;
  PerItem<int32_t> lengths;
};

}  // namespace seqkern
