// The steps of a linear cross-entropy that are not products. It works on a chunk of tokens at a time, each of
// which has a row in the workspace. The structs are trivially copyable, their kernels need no workspace, and
// all addresses are on the device unless it says otherwise. Real stands for the type of sums.
#pragma once

#include <cstdint>

#include "core/inline.h"
#include "core/views.h"

namespace seqkern {

// The leading dimensions of a tensor, innermost first.
struct TokenAxes {
  int64_t rank = 0;
  int64_t sizes[kMaxRank - 1] = {};
  int64_t strides[kMaxRank - 1] = {};

  // Of a row-major index.
  SEQKERN_INLINE int64_t offset(int64_t token) const {
    int64_t sum = 0;
    for (int axis = 0; axis < rank; ++axis) {
      const bool is_outermost = axis + 1 == rank;
      sum += (is_outermost ? token : token % sizes[axis]) * strides[axis];
      if (!is_outermost) token /= sizes[axis];
    }
    return sum;
  }
};

// The token that a row holds.
struct LossRow {
  static constexpr int64_t kIgnored = -1;  // So is a row that only fills up the last chunk.
  static constexpr int64_t kOutside = -2;  // Of the vocabulary.

  int64_t token = 0;
  int64_t label = kIgnored;
};

struct LossLabels {
  VectorView values;  // With a stride of 1.
  TokenAxes axes;
  int64_t tokens;
  int64_t classes;
  int64_t ignore_index;

  SEQKERN_INLINE LossRow row_of(int64_t token) const {
    const int64_t label = token < tokens ? values.integer(axes.offset(token)) : ignore_index;
    if (label == ignore_index) return {token, LossRow::kIgnored};
    return {token, label >= 0 && label < classes ? label : LossRow::kOutside};
  }
};

// Fills a chunk's table, and splits each token's incoming gradient into a weight for its row and a scale for
// the chunk. The largest finite weight is `lift` in size, so that the logits' gradients fit their type
// however large or small the incoming ones are.
struct LossWeightsProblem {
  DType real_type;
  int64_t rows;
  const LossRow* listed;  // The table, on the host. If null it is made from `labels`, from `first_token` on.
  LossLabels labels;
  int64_t first_token;
  int64_t divisor;   // Of the loss. If 0, the first chunk counts the labels that are not ignored.
  VectorView dloss;  // With a stride of 1. If absent it is 1.
  TokenAxes dloss_axes;
  double lift;
  double factor;  // Of all gradients.

  LossRow* table;
  void* weights;         // A Real for each row.
  void* loss_scale;      // One Real, which is kept from chunk to chunk.
  void* gradient_scale;  // One Real.
};

// Finds each row's loss, and perhaps replaces the row by its weight times the loss's gradient by the scaled
// logits. That is 0 for an ignored row, whatever it holds, and NaN for a label outside the vocabulary.
struct LossRowsProblem {
  static constexpr int64_t kPitchStep = 32;

  DType dtype;  // Of the gradients, which begin where their row does.
  int64_t rows;
  int64_t classes;
  int64_t pitch;     // In Reals: a multiple of kPitchStep. What lies after the classes may be overwritten.
  void* logits;      // Reals, before the bias. They are lost in any case.
  const void* bias;  // `pitch` Reals, or null.
  double logit_scale;
  double softcap;  // 0 for none.
  double label_smoothing;
  bool wants_gradients;
  const LossRow* table;
  const void* weights;
  void* losses;  // A Real for each row.
};

// A floating tensor as rows of channels.
struct RowsView {
  void* data = nullptr;
  DType dtype = DType::kF32;
  TokenAxes axes;
  int64_t channel_stride = 0;
  const LossRow* table = nullptr;  // If given, a row is that of its token, and an ignored row is missing.

  SEQKERN_INLINE bool has(int64_t row) const {
    return data != nullptr && (table == nullptr || table[row].label != LossRow::kIgnored);
  }
  SEQKERN_INLINE int64_t offset(int64_t row) const { return axes.offset(table ? table[row].token : row); }
};

// target = scale * source, rounded once. A missing row of the target is left out, and one of the source is
// taken as zeros.
struct RowCopyProblem {
  int64_t rows;
  int64_t channels;
  RowsView target;
  RowsView source = {};
  const void* scale = nullptr;     // One Real, or null for 1.
  const float* factors = nullptr;  // Null, or those that a FusedLossProblem has left for the rows.
};

}  // namespace seqkern
