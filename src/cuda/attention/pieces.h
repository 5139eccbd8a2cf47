#pragma once

#include <cstdint>

#include "core/views.h"

namespace seqkern::cuda {

// Whether a tensor is absent, or its rows are made of aligned 16-byte pieces.
template <class Void>
bool has_whole_pieces(const BasicHeadsView<Void>& view, int64_t channels) {
  const int64_t elements = channels | view.batch_stride | view.head_stride | view.token_stride;
  return !view || (view.channel_stride == 1 && channels > 0 && elements * view.element_size % 16 == 0 &&
                   reinterpret_cast<uintptr_t>(view.data) % 16 == 0);
}

}  // namespace seqkern::cuda
