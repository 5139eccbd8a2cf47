// Gradients that several blocks add up, in f32.
#pragma once

#include <cstdint>

#include "backend/workspace.h"
#include "cuda/attention/span.h"

namespace seqkern::cuda {

// Stored in the order in which the tensor cores hold them, so that adding to them needs no rearranging. A
// strip of 16 rows is contiguous. It holds one fragment for every 8 channels, and a fragment holds four
// registers for each lane: rows lane / 4 and lane / 4 + 8, each with channels 2 (lane % 4) and the next.
struct GradientSums {
  static constexpr int kStripRows = 16;
  static constexpr int kFragmentChannels = 8;
  using Strips = RowRuns<kStripRows>;

  float* data = nullptr;
  Strips strips;
  uint32_t channels = 0;  // A multiple of kFragmentChannels.
  // A fragment then holds 32 lanes for each register instead, which suits additions of one number per lane.
  bool by_register = false;

  static GradientSums take(WorkspaceCarver& workspace, const Strips& strips, int64_t channels) {
    return {workspace.take<float>(strips.count, kStripRows * channels), strips,
            static_cast<uint32_t>(channels)};
  }

  static Strips strips_of_queries(const AttentionInputs& inputs) {
    return Strips::of(inputs, inputs.batch, inputs.q_heads, inputs.q_len);
  }

  SEQKERN_INLINE explicit operator bool() const { return data != nullptr; }

  SEQKERN_INLINE uint32_t strip_of(int index, int origin, uint32_t head, uint32_t row) const {
    return strips.at(strips.first(index, origin), head, row);
  }

  SEQKERN_INLINE float* fragment(uint32_t strip, uint32_t channel) const {
    return data + (uint64_t{strip} * channels + channel) * kStripRows;
  }
};

}  // namespace seqkern::cuda
