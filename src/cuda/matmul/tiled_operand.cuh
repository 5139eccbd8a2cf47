// An operand's way from global to shared memory in the tiled kernel.
#pragma once

#include <cstdint>

#include "cuda/matmul/families.h"
#include "cuda/matmul/product.cuh"
#include "cuda/ptx/mma.cuh"

namespace seqkern::cuda::matmul {

inline constexpr int kTiledThreads = 256;

// The tensor cores are so soon done with a step that it must be long, to outweigh the cost of its loads.
SEQKERN_INLINE constexpr int step_terms(int64_t element_size) {
  return element_size == 4 ? 16 : 128 / element_size;
}

struct TileReading {
  bool along_depth;  // Whether neighbouring lanes read neighbouring terms, or else neighbouring lines.
  int width;         // How many aligned neighbours can be read at once: 16 bytes of them, 4 bytes, or one.
};

// One step of kSide lines, which are rows of x or columns of y. In shared memory f32 lies term by term, as
// FMA wants it, bytes lie line by line, as tensor cores want them, and 16-bit numbers as in global memory.
template <class T, int kSide>
struct OperandTile {
  static constexpr int kDepth = step_terms(sizeof(T));
  static constexpr int kVector = kVectorBytes / sizeof(T);
  static constexpr int kWord = sizeof(uint32_t) / sizeof(T);
  // The padding spreads eight lines or terms over all banks.
  static constexpr int kLinePitch = kDepth + kVector;
  static constexpr int kTermPitch = kSide + kVector;

  alignas(kVectorBytes) T elements[kSide * kLinePitch];

  __host__ __device__ static bool lies_by_lines(bool along_depth) {
    return sizeof(T) == 1 || (sizeof(T) == 2 && along_depth);
  }

  __device__ __forceinline__ static int place(bool by_lines, int line, int term) {
    return by_lines ? line * kLinePitch + term : term * kTermPitch + line;
  }
};

// Each thread copies a single term, or vector of terms, of several lines. So a step costs it one offset.
template <class T, int kSide, int64_t LoopOffsets::*kOperand>
class TileLoader {
  using Tile = OperandTile<T, kSide>;
  static constexpr int kLinesAtOnce = kTiledThreads / Tile::kDepth;

 public:
  // `starts` has an address for each line of the tile. Those from `lines` on repeat the first.
  __device__ __forceinline__ TileLoader(const TileReading& reading, const T* const* starts, int lines)
      : reading_(reading), starts_(starts), lines_(lines) {}

  // Moves to the step that begins with term `first`. One with an incomplete vector is read by elements.
  __device__ __forceinline__ void seek(const MatmulLoops& loops, int64_t first) {
    const int terms = lesser(loops.depth.count - first, Tile::kDepth);
    width_ = ((reading_.along_depth ? terms : lines_) & (reading_.width - 1)) == 0 ? reading_.width : 1;
    const int element = threadIdx.x * width_;
    const int term = reading_.along_depth ? element % Tile::kDepth : threadIdx.x / kLinesAtOnce;
    line_ = reading_.along_depth ? element / Tile::kDepth : threadIdx.x % kLinesAtOnce * width_;
    exists_ = term < terms;
    offset_ = offsets_in(loops, loops.depth, first + (exists_ ? term : 0)).*kOperand;
    place_ = Tile::place(Tile::lies_by_lines(reading_.along_depth), line_, term);
  }

  // The short way to the next step, if both lie wholly in one run of k.
  __device__ __forceinline__ void advance(const MatmulLoops& loops) {
    offset_ += Tile::kDepth * loops.depth.inner.stride.*kOperand;
  }

  __device__ __forceinline__ void load(Tile& tile) const {
    T* to = tile.elements + place_;
    const T* const* starts = starts_ + line_;
    const int pitch = Tile::lies_by_lines(reading_.along_depth) ? Tile::kLinePitch : 1;
    if (width_ == Tile::kVector) {
#pragma unroll
      for (int line = 0; line < kSide; line += kLinesAtOnce * Tile::kVector) {
        ptx::copy_async<kVectorBytes>(to + line * pitch, starts[line] + offset_, exists_);
      }
    } else if (sizeof(T) == 4 || width_ == Tile::kWord) {
#pragma unroll
      for (int line = 0; line < kSide; line += kLinesAtOnce * Tile::kWord) {
        ptx::copy_async<sizeof(uint32_t)>(to + line * pitch, starts[line] + offset_, exists_);
      }
    } else if constexpr (sizeof(T) < 4) {
      // No asynchronous copy is this narrow.
      using Bits = typename Quad<T>::Bits;
      constexpr int kInFlight = 16;
#pragma unroll 1
      for (int first = 0; first < kSide; first += kInFlight * kLinesAtOnce) {
        Bits values[kInFlight];
#pragma unroll
        for (int index = 0; index < kInFlight; ++index) {
          const T* from = starts[first + index * kLinesAtOnce] + offset_;
          values[index] = exists_ ? __ldg(reinterpret_cast<const Bits*>(from)) : 0;
        }
#pragma unroll
        for (int index = 0; index < kInFlight; ++index) {
          *reinterpret_cast<Bits*>(to + (first + index * kLinesAtOnce) * pitch) = values[index];
        }
      }
    }
  }

 private:
  const TileReading& reading_;
  const T* const* starts_;
  int lines_;
  int line_ = 0;
  int place_ = 0;
  int64_t offset_ = 0;
  int width_ = 1;
  bool exists_ = false;
};

}  // namespace seqkern::cuda::matmul
