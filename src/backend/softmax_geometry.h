// Where the rows of a softmax lie. A row is one set of elements that are normalised together, whichever way
// it runs through memory.
#pragma once

#include <cstdint>

#include "core/inline.h"
#include "seqkern/tensor.h"

namespace seqkern {

// A place in each tensor of a call, or a step from one to another, in elements. 0 for what a call lacks.
struct SoftmaxOffsets {
  int64_t source = 0;    // x, or the backward's y
  int64_t gradient = 0;  // dy
  int64_t result = 0;    // out, or dx
  int64_t mask = 0;
  int64_t index = 0;  // The row-major index in the logical shape, with dropout only.

  bool operator==(const SoftmaxOffsets&) const = default;

  SEQKERN_INLINE SoftmaxOffsets plus(const SoftmaxOffsets& step, int64_t times = 1) const {
    return {source + step.source * times, gradient + step.gradient * times, result + step.result * times,
            mask + step.mask * times, index + step.index * times};
  }
};

struct SoftmaxDimension {
  int64_t size = 1;
  SoftmaxOffsets stride;
  // For a row dimension that is part of a padded logical axis: that axis's entry in `limits`, and how far
  // along it one step goes. Otherwise -1 and 0.
  int limit = -1;
  int64_t logical_step = 0;
};

// Which dimension has stride 1 in every tensor. It says nothing of padding, alignment, operands or `index`.
enum class SoftmaxShape : uint8_t {
  kRows,     // The axis is one dimension, and has stride 1 (or size 1).
  kColumns,  // The axis is one dimension; inner() has stride 1, so neighbouring rows are side by side.
  kBlocks,  // The axis is two dimensions. The second has stride 1, and its size is inner()'s stride: nChw16c.
  kStrided  // Anything else.
};

// Dimensions of size 1 are gone, and neighbours are merged wherever every tensor, operand and `index` allow.
// So a dense tensor has one row dimension in kRows, and at most two in kColumns.
struct SoftmaxGeometry {
  static constexpr int kMaxRowRank = kMaxRank - 1;
  static constexpr int kMaxLimits = kMaxRank / 2;

  SoftmaxShape shape = SoftmaxShape::kRows;
  int64_t rows = 0;           // The product of the row dimensions, rows of padding included. At least 1.
  int64_t length = 0;         // The logical size of the axis. At least 1.
  int64_t padded_length = 0;  // The product of its dimensions. Positions from `length` on are padding.

  // dimensions[0, row_rank) count the rows, from the largest stride of the result to the smallest.
  // dimensions[row_rank, rank) make up the axis, most significant first: several only if it is blocked.
  // Neither range is empty.
  int row_rank = 0;
  int rank = 0;
  SoftmaxDimension dimensions[kMaxRank + 1];

  // The logical sizes of the other axes that are padded. A row past any of them is all padding.
  int limit_count = 0;
  int64_t limits[kMaxLimits] = {};

  SEQKERN_INLINE const SoftmaxDimension& inner() const { return dimensions[row_rank - 1]; }

  // The least significant dimension of the axis, which is all of it in kRows and kColumns.
  SEQKERN_INLINE const SoftmaxDimension& along() const { return dimensions[rank - 1]; }

  // Padding may hold anything, and is written as 0 in the result and the mask.
  SEQKERN_INLINE bool has_padding() const { return limit_count > 0 || padded_length > length; }

  // An element is at row_start(row).plus(position(p)).
  SEQKERN_INLINE SoftmaxOffsets row_start(int64_t row) const { return locate(row, 0, row_rank); }
  SEQKERN_INLINE SoftmaxOffsets position(int64_t number) const { return locate(number, row_rank, rank); }

  SEQKERN_INLINE bool is_padding(int64_t row) const {
    for (int limit = 0; limit < limit_count; ++limit) {
      int64_t coordinate = 0;
      int64_t rest = row;
      for (int d = row_rank - 1; d >= 0; --d) {
        if (dimensions[d].limit == limit)
          coordinate += rest % dimensions[d].size * dimensions[d].logical_step;
        rest /= dimensions[d].size;
      }
      if (coordinate >= limits[limit]) return true;
    }
    return false;
  }

 private:
  SEQKERN_INLINE SoftmaxOffsets locate(int64_t number, int first, int end) const {
    SoftmaxOffsets offsets;
    for (int d = end - 1; d > first; --d) {
      offsets = offsets.plus(dimensions[d].stride, number % dimensions[d].size);
      number /= dimensions[d].size;
    }
    return offsets.plus(dimensions[first].stride, number);
  }
};

}  // namespace seqkern
