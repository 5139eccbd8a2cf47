// The sizes of the mma.sync kernels' tiles.
//
// A block keeps some rows of one operand and streams over the rows of another. These are the rows and the
// columns of its scores. But for kAllGradients and the gradients of whole wide heads, which a device can do
// without, each tiling fits the 99 KiB of shared memory that every supported device has.
#pragma once

#include <cstddef>
#include <cstdint>

namespace seqkern::cuda::mma {

enum class Pass : uint8_t {
  kForward,
  kDecode,
  kRefinement,
  kQueryGradient,
  kDecodeGradient,  // dq of as few queries as kDecode takes.
  kKeyGradient,
  kAllGradients,
  kMaskGradient,
  kBiasGradient
};

// How tiles hold a problem's operands. The plain path converts any input to f32, in chunks of channels.
enum class Format : uint8_t { kF16, kBF16, kF32, kPlain };

// The channels of a tile that takes longer rows in chunks.
inline constexpr int kChunkChannels = 128;

// 16-bit heads of more than kMostTileChannels count as this many. They are chunked in tiles of that width.
inline constexpr int kMostTileChannels = 256;
inline constexpr int kWideChannels = 2 * kMostTileChannels;

// Wider heads that are not chunked count as this many: those of 8 bits, and for gradients where they fit.
inline constexpr int kWholeChannels = 576;

constexpr int tile_channels(int channels) { return channels == kWideChannels ? kMostTileChannels : channels; }

struct Tiling {
  int warps;
  int warp_rows;
  int columns;
  int blocks;  // Those that a multiprocessor's registers must hold at once.
  int slice;   // The channels of the result that one block computes.

  constexpr int rows() const { return warps * warp_rows; }

  // The diagonals of a warp's scores that every eighth of its rows touch.
  constexpr int diagonal_line() const { return warp_rows + columns - 8; }
};

constexpr int row_bytes(Format format, int channels) { return channels * (format < Format::kF32 ? 2 : 4); }

// With 16 rows to a warp, 16-bit products wait for shared memory. So a warp takes 32 wherever its sums then
// leave room in 255 registers: warp_rows * (result channels + score columns) / 32 is at most 192.
constexpr Tiling tiling_of(Pass pass, Format format, int channels) {
  const int bytes = row_bytes(format, channels);
  if (pass == Pass::kMaskGradient) return {4, 16, 64, 2, channels};
  if (pass == Pass::kBiasGradient)
    return {4, bytes <= 256 ? 32 : 16, bytes <= 128 ? 64 : bytes <= 256 ? 32 : 16, 2, channels};
  if (channels == kWholeChannels && pass == Pass::kKeyGradient) return {4, 16, 32, 1, channels / 3};
  if (channels == kWholeChannels && pass == Pass::kQueryGradient) return {4, 16, 32, 1, channels / 2};
  if (channels == kWholeChannels) return {2, 16, 32, 3, kMostTileChannels};
  if (format == Format::kPlain) return {4, 16, 32, 2, channels};
  if (pass == Pass::kRefinement)
    return {bytes <= 512 ? 4 : 2, bytes <= 256 ? 32 : 16,
            bytes <= 128   ? 64
            : bytes <= 512 ? 32
                           : 16,
            2, channels};
  if (pass == Pass::kDecode) return {1, 16, bytes <= 256 ? 64 : bytes <= 512 ? 32 : 16, 8, channels};
  if (pass == Pass::kDecodeGradient) return {1, 16, bytes <= 128 ? 64 : 32, 8, channels};
  if (format == Format::kF32) {
    if (pass == Pass::kForward) return {4, channels <= 128 ? 32 : 16, channels <= 128 ? 32 : 16, 2, channels};
    return channels <= 128 ? Tiling{4, 16, 32, 2, channels} : Tiling{2, 16, 16, 2, 128};
  }
  if (channels > 128)
    return {4, 16, pass == Pass::kForward ? 64 : 32, 2, pass == Pass::kKeyGradient ? 128 : 256};
  if (pass == Pass::kForward) return {4, 32, 64, channels == 64 ? 3 : 2, channels};
  if (pass == Pass::kQueryGradient) return {4, 32, channels == 64 ? 64 : 32, 2, channels};
  if (channels == 64) return {4, 32, 32, 2, 64};
  // With fewer keys to a block, the additions to dq would be more than L2 can take.
  return pass == Pass::kAllGradients ? Tiling{8, 16, 64, 1, 128} : Tiling{4, 16, 64, 2, 128};
}

// One of the compiled kernels.
struct Variant {
  Pass pass;
  Format format;
  int channels;            // 64, 128, 256, kWideChannels or kWholeChannels
  bool has_bytes = false;  // The tiles of keys and values have 8 bits, and that of the queries f16.

  constexpr Tiling tiling() const { return tiling_of(pass, format, tile_channels(channels)); }
  constexpr int threads() const { return 32 * tiling().warps; }

  constexpr size_t shared_memory() const {
    const Tiling sizes = tiling();
    const size_t pitch = row_bytes(format, tile_channels(channels)) + 16;
    const size_t kept = sizes.rows() * pitch;
    const size_t streamed = sizes.columns * pitch;
    if (has_bytes) return kept + sizes.columns * (channels + sizes.slice + size_t{32});
    switch (pass) {
      case Pass::kForward:
      case Pass::kDecode: return kept + 2 * streamed;
      case Pass::kRefinement:
      case Pass::kQueryGradient:
      case Pass::kDecodeGradient:
      case Pass::kKeyGradient: return 2 * kept + 2 * streamed;
      case Pass::kBiasGradient:
        return 2 * kept + 2 * streamed + sizeof(float) * sizes.warps * 8 * sizes.diagonal_line();
      case Pass::kAllGradients:
        return 2 * kept + 4 * streamed + sizes.rows() * (row_bytes(format, sizes.columns) + size_t{16});
      default: return kept + streamed;
    }
  }
};

}  // namespace seqkern::cuda::mma
