// Whether strided views share memory. Their extents must fit in 62 bits.
#pragma once

#include "seqkern/tensor.h"

namespace seqkern {

// False only if no two elements of the layout can share an address.
bool may_overlap_itself(const Layout& layout);

// False only if the tensors share no byte. Interleaved views, as of a packed q, k and v, are told apart.
bool may_overlap(const ConstTensor& a, const ConstTensor& b);

// Whether each index names the same bytes in both tensors, as it must for an operator to run in place.
bool are_same_elements(const ConstTensor& a, const ConstTensor& b);

}  // namespace seqkern
