// How the groups of a GPU share a CTC recursion.
//
// Pair i is the states of label i and of the blank before it; an item has one more pair than labels. In one
// frame a pair hears only from the pair before it. So whoever holds a range of pairs can go on for n frames
// alone, at the price that the first n of them, its *halo*, go stale.
#pragma once

#include <cstdint>

#include "backend/ctc_problem.h"
#include "core/inline.h"
#include "core/integers.h"

namespace seqkern::gpu {

// Frames go by in chunks. The loss keeps its states between chunks, and an alignment packs a chunk's choices
// in one word.
inline constexpr int kChunkFrames = 8;

// A group has a multiple of `unit` threads, and no more than `most`.
struct GroupSizes {
  int unit;
  int most;
};

// A group to a tile of pairs, and a launch to a span of frames. Tiles overlap by a halo of one span.
struct PairTiling {
  int width;  // The pairs of a tile.
  int span;   // A multiple of kChunkFrames. With a single tile it takes in all frames.
  int tiles;

  // The fewest tiles of at most `widest` pairs, as narrow as can be in multiples of `unit`.
  static PairTiling cover(int64_t pairs, int64_t frames, int unit, int widest, int span) {
    const int64_t tiles = pairs <= widest ? 1 : ceil_div(pairs - span, widest - span);
    return {static_cast<int>(round_up(ceil_div(pairs + (tiles - 1) * span, tiles), unit)),
            tiles == 1 ? static_cast<int>(round_up(greater(frames, 1), kChunkFrames)) : span,
            static_cast<int>(tiles)};
  }

  SEQKERN_INLINE int first(int tile) const { return tile * (width - span); }
  SEQKERN_INLINE int first_owned(int tile) const { return tile == 0 ? 0 : first(tile) + span; }
};

// The logits of a frame that a thread keeps in registers. A *dense* row is long, with adjacent classes.
SEQKERN_INLINE constexpr int held_logits(bool is_dense) { return is_dense ? 32 : 8; }

inline bool has_dense_rows(const CtcInputs& inputs, const FramesView& grad) {
  return inputs.classes > 256 && inputs.logits.class_stride == 1 && (!grad || grad.class_stride == 1);
}

// The loss pads an item to whole chunks with at least one frame that can only be blank. All paths then end in
// the last blank.
SEQKERN_INLINE int padded_chunks(int frames) { return frames / kChunkFrames + 1; }

}  // namespace seqkern::gpu
