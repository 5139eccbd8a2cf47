// Gradients that several blocks add up, in f32.
#pragma once

#include <cstdint>

#include "backend/workspace.h"
#include "core/integers.h"

namespace seqkern::cuda {

// Stored in the order in which the tensor cores hold them, so that adding to them needs no rearranging. A
// strip of 16 rows is contiguous. It holds one fragment for every 8 channels, and a fragment holds four
// registers for each lane: rows lane / 4 and lane / 4 + 8, each with channels 2 (lane % 4) and the next.
struct GradientSums {
  static constexpr int kStripRows = 16;
  static constexpr int kFragmentChannels = 8;
  static constexpr int kRowPadding = 64;

  float* data = nullptr;
  uint32_t batch = 0;
  uint32_t heads = 0;
  uint32_t rows = 0;
  uint32_t channels = 0;  // A multiple of kFragmentChannels.
  uint32_t strips_per_head = 0;
  // A fragment then holds 32 lanes for each register instead, which suits additions of one number per lane.
  bool by_register = false;

  static int64_t strips_for(int64_t rows) { return round_up(rows, kRowPadding) / kStripRows; }

  // The number of strips must fit 32 bits.
  static GradientSums take(WorkspaceCarver& workspace, int64_t batch, int64_t heads, int64_t rows,
                           int64_t channels) {
    const auto narrow = [](int64_t size) { return static_cast<uint32_t>(size); };
    const int64_t strips_per_head = strips_for(rows);
    float* data = workspace.take<float>(batch * heads * strips_per_head, kStripRows * channels);
    return {data, narrow(batch), narrow(heads), narrow(rows), narrow(channels), narrow(strips_per_head)};
  }

  SEQKERN_INLINE explicit operator bool() const { return data != nullptr; }
  SEQKERN_INLINE uint32_t strips() const { return batch * heads * strips_per_head; }

  SEQKERN_INLINE uint32_t strip_of(uint32_t item, uint32_t head, uint32_t row) const {
    return (item * heads + head) * strips_per_head + row / kStripRows;
  }

  SEQKERN_INLINE float* fragment(uint32_t strip, uint32_t channel) const {
    return data + (uint64_t{strip} * channels + channel) * kStripRows;
  }
};

}  // namespace seqkern::cuda
