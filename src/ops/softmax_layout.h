// Reduces the layouts of a softmax, blocked or not, to its geometry.
#pragma once

#include <span>

#include "backend/softmax_problem.h"
#include "core/checker.h"
#include "seqkern/softmax.h"

namespace seqkern {

// The tensors that share the array shape. Those that a call lacks are null.
struct SoftmaxLayouts {
  const Layout* source;
  const Layout* gradient;
  const Layout* result;
  const Layout* mask;
  bool needs_index;
};

// A binary post-op, which is to get its strides, and its operand.
struct SoftmaxOperand {
  SoftmaxPostOp* post_op;
  const Layout* layout;
};

inline const Dims& logical_shape(const Layout& array, const SoftmaxOptions& options) {
  return options.blocked ? options.blocked->shape : array.shape;
}

// That the blocks fit the array, and that the axis is one of its logical ones.
void check_softmax_layout(const Checker& check, const char* name, const Layout& array,
                          const SoftmaxOptions& options);

// It has no rows if the arrays are empty.
SoftmaxGeometry softmax_geometry(const SoftmaxLayouts& layouts, const SoftmaxOptions& options,
                                 std::span<const SoftmaxOperand> operands = {});

}  // namespace seqkern
