// Hopper's narrow kernels, for decoding and for Longformer's global tokens. Each keeps one tile of rows and
// streams a head's tokens past it, so it waits for memory. A block is one warpgroup, and takes every few
// tiles of a head.
#pragma once

namespace seqkern::cuda::hopper::narrow {

inline constexpr int kTileRows = 64;
inline constexpr int kMostChannels = 128;

}  // namespace seqkern::cuda::hopper::narrow
