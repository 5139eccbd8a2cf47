#pragma once

#include <cstddef>
#include <cstdint>

#include "backend/workspace.h"
#include "cuda/attention/span.h"
#include "cuda/device.h"

namespace seqkern::cuda {

// A row-major copy, in a workspace, of a tensor with a row for each query. Each is f32, f16 or bf16.
class DenseCopy {
 public:
  struct Shape {
    int64_t batch;
    int64_t heads;
    int64_t tokens;
    int64_t channels;
  };

  DenseCopy(WorkspaceCarver& carver, const AttentionInputs& inputs, const ConstHeadsView& source,
            int64_t channels, DType dtype);

  // The copy. Where the carver only counts, this has the copy's strides and alignment but no memory.
  const ConstHeadsView& view() const { return copy_; }

  // Queues the copying, with each channel multiplied by its scale if there is one.
  void write(const Queue& queue, const VectorView& channel_scale = {}) const;

 private:
  ConstHeadsView source_;
  Shape shape_;
  std::byte* memory_;
  ConstHeadsView copy_;
};

}  // namespace seqkern::cuda
