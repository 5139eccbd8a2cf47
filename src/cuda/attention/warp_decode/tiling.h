// Decoding by warps, for few queries on a key head. Each warp copies keys and values to tiles of its own and
// multiplies them, so until the end it waits for no other. The warps of all blocks that share a tile of
// queries take turns at its keys, a step at a time.
#pragma once

namespace seqkern::cuda::warp_decode {

inline constexpr int kRows = 16;
inline constexpr int kMostChannels = 128;

// The tiles of this many warps keep the memory busy. They are one block of a multiprocessor, or two.
inline constexpr int kMostWarps = 8;
inline constexpr int kFewestWarps = 4;
inline constexpr int kStages = 2;

// A tile has at most 4 KiB, and each of its keys a lane that finds it.
constexpr int step_keys(int row_bytes) { return row_bytes > 128 ? 16 : 32; }

}  // namespace seqkern::cuda::warp_decode
