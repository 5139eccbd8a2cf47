#pragma once

#include "seqkern/tensor.h"

namespace seqkern {

// Whether each index names the same bytes in both tensors, as it must for an operator to run in place.
inline bool are_same_elements(const ConstTensor& a, const ConstTensor& b) {
  if (a.data != b.data || a.device != b.device || a.shape != b.shape || size_of(a.dtype) != size_of(b.dtype))
    return false;
  for (int axis = 0; axis < a.rank(); ++axis) {
    if (a.size(axis) > 1 && a.strides[axis] != b.strides[axis]) return false;
  }
  return true;
}

}  // namespace seqkern
