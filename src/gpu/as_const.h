#pragma once

#include "core/views.h"

namespace seqkern::gpu {

inline ConstHeadsView as_const(const HeadsView& view) {
  return {view.data,        view.dtype,        view.element_size,  view.batch_stride,
          view.head_stride, view.token_stride, view.channel_stride};
}

}  // namespace seqkern::gpu
