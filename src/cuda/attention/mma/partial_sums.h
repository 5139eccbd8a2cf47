// A gradient that several blocks sum into, each in an f32 copy of its own.
#pragma once

#include <cstdint>

#include "backend/workspace.h"
#include "core/views.h"
#include "cuda/device.h"

namespace seqkern::cuda::mma {

struct PartialSums {
  int64_t sizes[4];  // Of the gradient, with 1 where it broadcasts.
  int64_t count;
  float* data = nullptr;  // (count, sizes...)

  SEQKERN_INLINE int64_t elements() const { return sizes[0] * sizes[1] * sizes[2] * sizes[3]; }

  void take(WorkspaceCarver& carver) { data = carver.take<float>(count, elements()); }

  HeadsView first() const {
    return heads_view(Tensor(data, DType::kF32, Dims{sizes[0], sizes[1], sizes[2], sizes[3]}));
  }

  // Adds the copies in a fixed order.
  void write_total(const Queue& queue, const HeadsView& to) const;
};

}  // namespace seqkern::cuda::mma
