// Pieces from which several operators make their Problem.
#pragma once

#include "backend/kernel.h"
#include "core/views.h"
#include "seqkern/dropout.h"

namespace seqkern {

// A tensor's address for a Problem, in which null means absent. A tensor without memory gets a stand-in.
template <class Void>
BasicTensor<Void> with_address(BasicTensor<Void> tensor) {
  alignas(kWorkspaceAlignment) static char placeholder;
  if (!tensor.data) tensor.data = &placeholder;
  return tensor;
}

inline VectorView vector_view(const ConstTensor& tensor, int64_t stride) {
  return {with_address(tensor).data, tensor.dtype, tensor.device == Device{}, stride};
}

inline bool may_drop(const Dropout& dropout) { return dropout.p.address != nullptr || dropout.p.value != 0; }

}  // namespace seqkern
