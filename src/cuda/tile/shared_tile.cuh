// Rows of a tensor in shared memory, and how they get there and back. The whole block calls every function.
//
// A Shape has:
// - T and kChannels: the type and number of the elements in a row of a tile.
// - kThreads: the size of the block.
// - kStrided: whether tensors have any type and strides, or are of type T with rows of 16-byte pieces.
// - kConvertsBytes: whether such tensors may also be of int8 or e4m3.
// - kChunked: whether rows may be longer than kChannels. A tile then loads a chunk when a product needs it.
// - kReadsOnce: whether no other block wants the same rows.
// - kSwapped: whether its dot products must round as those of the exchanged tiles do.
//
// Rows have `view`, `count`, `channels`, `offset(row)` and `has(row)`, which is false from `count` on. Beyond
// the two sizes they read as zero. Those that `may_have_gaps()` lack other rows too: see clear_gaps.
#pragma once

#include <cstddef>
#include <cstdint>

#include "cuda/element.cuh"
#include "cuda/lanes.cuh"
#include "cuda/tile/products.cuh"

namespace seqkern::cuda {

// Hands out the block's shared memory.
class SharedMemory {
 public:
  __device__ __forceinline__ std::byte* take(int bytes) {
    extern __shared__ uint4 tile_memory[];
    used_ += bytes;
    return reinterpret_cast<std::byte*>(tile_memory) + (used_ - bytes);
  }

 private:
  int used_ = 0;
};

// After this, tiles that were read can be fetched, and all but the last few that were fetched can be read.
template <int kPending = 0>
__device__ __forceinline__ void await_tiles() {
  ptx::wait_for_copies<kPending>();
  __syncthreads();
}

template <class T>
__device__ __forceinline__ uint4 add_pieces(const uint4& first, const uint4& second) {
  const auto add = [](uint32_t a, uint32_t b) {
    if constexpr (sizeof(T) == 2) {
      return pack<T>(unpack<T>(a).x + unpack<T>(b).x, unpack<T>(a).y + unpack<T>(b).y);
    } else {
      return __float_as_uint(__uint_as_float(a) + __uint_as_float(b));
    }
  };
  return {add(first.x, second.x), add(first.y, second.y), add(first.z, second.z), add(first.w, second.w)};
}

template <class Shape, int kRows, class Rows>
class SharedTile {
  using T = typename Shape::T;
  static constexpr int kRowBytes = Shape::kChannels * sizeof(T);
  static constexpr int kPiece = 16 / sizeof(T);
  static constexpr int kWarps = Shape::kThreads / kWarpSize;
  // Testing each copy takes registers, which some shapes can spare. Listed rows may be queries, and no loop
  // clears the gaps of those.
  static constexpr bool kSkipsGaps = Shape::kChunked || Shape::kReadsOnce || requires(Rows rows) {
    rows.list;
  };

 public:
  // The padding spreads eight rows over all banks.
  static constexpr int kPitch = kRowBytes + 16;

  __device__ __forceinline__ explicit SharedTile(SharedMemory& memory) : data_(memory.take(kRows * kPitch)) {}

  __device__ __forceinline__ std::byte* row(int index) const { return data_ + index * kPitch; }

  // A row's 16 bytes of padding, which are the caller's to use.
  __device__ __forceinline__ std::byte* margin(int row) const { return data_ + row * kPitch + kRowBytes; }

  __device__ __forceinline__ void fetch(const Rows& rows) {
    rows_ = rows;
    chunk_ = -1;
    if constexpr (!Shape::kChunked) copy_pieces(0);
    ptx::commit_copies();
  }

  // Between the fetch of these rows and the await_tiles before their use. The whole block calls it.
  __device__ __forceinline__ void clear_gaps(const Rows& rows) {
    if (!kSkipsGaps && rows.may_have_gaps()) {
      await_tiles();
      clear_arrived_gaps(rows);
    }
  }

  // The same after an await_tiles, and without a branch, which would make the pass for all gradients spill.
  __device__ __forceinline__ void clear_arrived_gaps(const Rows& rows) {
    if constexpr (!kSkipsGaps) {
      static_assert(kRows <= Shape::kThreads);
      const int row = thread_in_branch() % kRows;
      const bool is_gap = !rows.has(row);
#pragma unroll
      for (int channel = 0; channel < Shape::kChannels; channel += kPiece)
        ptx::clear_piece(&at(row, channel), is_gap);
    }
  }

  __device__ __forceinline__ void swap(SharedTile& other) {
    const SharedTile own = *this;
    *this = other;
    other = own;
  }

  // Multiplies the channels of the rows last fetched. Only a tile of f32 can hold the products.
  __device__ __forceinline__ void apply_channel_scale(const VectorView& scale) {
    if constexpr (Shape::kChunked) {
      scale_ = &scale;
    } else {
      await_tiles();
      scale_channels(scale, 0, rows_.channels);
    }
  }

  // sums += this other^T. Each warp takes its own rows of this tile.
  template <int kM, int kN, class Other>
  __device__ __forceinline__ void dot(Other& other, Fragments<kM, kN>& sums) {
    const std::byte* own = data_ + threadIdx.x / kWarpSize * 16 * kM * kPitch;
    if constexpr (Shape::kChunked) {
      for (int first = 0; first < rows_.channels; first += Shape::kChannels) {
        __syncthreads();
        load_chunk(first);
        other.load_chunk(first);
        await_tiles();
        add_dot_products<T, kPitch, Shape::kSwapped>(sums, own, other.data_, channels_from(first));
      }
    } else {
      add_dot_products<T, kPitch, Shape::kSwapped>(sums, own, other.data_, Shape::kChannels);
    }
  }

  // sums += weights this, for the channels from `first` on, and as many rows as the weights have columns.
  template <int kM, int kK, int kN>
  __device__ __forceinline__ void add_weighted(const Weights<T, kM, kK>& weights, int first,
                                               Fragments<kM, kN>& sums, int first_row = 0) {
    const std::byte* rows = data_ + first_row * kPitch;
    if constexpr (Shape::kChunked) {
      __syncthreads();
      load_chunk(first);
      await_tiles();
      add_weighted_rows<kPitch>(sums, weights, rows, min(channels_from(first), 8 * kN));
    } else {
      add_weighted_rows<kPitch>(sums, weights, rows + first * sizeof(T), 8 * kN);
    }
  }

  // Writes sums to the channels from `first` on of other rows, through this tile, so that stores are wide.
  // If it `adds`, then to what they hold.
  template <int kM, int kN, class Destination>
  __device__ __forceinline__ void store(Fragments<kM, kN>& sums, const Destination& to, int first,
                                        bool adds) {
    store_pairs<kM, kN>(to, first, adds, [&](int row, int column) {
      const float2 values{sums.at(row, column), sums.at(row, column + 1)};
      if constexpr (sizeof(T) == 2) {
        return pack<T>(values.x, values.y);
      } else {
        return values;
      }
    });
  }

  // The same for what pair_at(row, column) gives: two elements of T's size.
  template <int kM, int kN, class Destination, class PairAt>
  __device__ __forceinline__ void store_pairs(const Destination& to, int first, bool adds, PairAt pair_at) {
    using Sums = Fragments<kM, kN>;
    await_tiles();
#pragma unroll
    for (int row = 0; row < Sums::kLaneRows; ++row) {
#pragma unroll
      for (int column = 0; column < Sums::kLaneColumns; column += 2)
        reinterpret_cast<decltype(pair_at(0, 0))&>(at(Sums::block_row(row), Sums::block_column(column))) =
            pair_at(row, column);
    }
    __syncthreads();
    const int channels = min(to.channels - first, 8 * kN);

    constexpr int kAcross = Shape::kStrided ? kWarpSize : 8;
    constexpr int kWidth = Shape::kStrided ? 1 : kPiece;
#pragma unroll 1
    for (int row = threadIdx.x / kAcross; row < min(to.count, kRows); row += Shape::kThreads / kAcross) {
      const int64_t offset = to.offset(row);
#pragma unroll
      for (int pass = 0; pass < 8 * kN; pass += kAcross * kWidth) {
        const int channel = pass + threadIdx.x % kAcross * kWidth;
        if (channel >= channels) break;
        if constexpr (Shape::kStrided) {
          const int64_t element = offset + (first + channel) * to.view->channel_stride;
          cuda::store(*to.view, element,
                      adds ? at(row, channel) + load(*to.view, element) : at(row, channel));
        } else {
          auto& piece = *reinterpret_cast<uint4*>(static_cast<T*>(to.view->data) + offset + first + channel);
          const auto own = reinterpret_cast<const uint4&>(at(row, channel));
          piece = adds ? add_pieces<T>(own, piece) : own;
        }
      }
    }
  }

 private:
  template <class, int, class>
  friend class SharedTile;

  __device__ __forceinline__ T& at(int row, int channel) const {
    return reinterpret_cast<T*>(data_ + row * kPitch)[channel];
  }

  __device__ __forceinline__ int channels_from(int first) const {
    return Shape::kStrided ? min(rows_.channels - first, Shape::kChannels) : Shape::kChannels;
  }

  __device__ __forceinline__ void load_chunk(int first) {
    if (chunk_ == first) return;
    chunk_ = first;
    if constexpr (Shape::kStrided) {
      if (Shape::kConvertsBytes && rows_.view->element_size == 1) {
        copy_elements(first, [&](int64_t offset) { return load_byte(*rows_.view, offset); });
      } else {
        copy_elements(first, [&](int64_t offset) { return load(*rows_.view, offset); });
      }
    } else {
      copy_pieces(first);
      ptx::commit_copies();
    }
    if constexpr (sizeof(T) == 4) {
      if (!scale_) return;
      await_tiles();
      scale_channels(*scale_, first, min(rows_.channels - first, Shape::kChannels));
    }
  }

  // Eight threads cover 128 bytes of a row.
  __device__ __forceinline__ void copy_pieces(int first) {
    const int channel = threadIdx.x % 8 * kPiece;
#pragma unroll
    for (int pass = 0; pass < kRows; pass += Shape::kThreads / 8) {
      const int row = pass + threadIdx.x / 8;
      const bool is_present = kSkipsGaps ? rows_.has(row) : row < rows_.count;
      const T* from = static_cast<const T*>(rows_.view->data) + rows_.offset(row) + first + channel;
#pragma unroll
      for (int step = 0; step < Shape::kChannels; step += 8 * kPiece) {
        const bool inside = is_present && first + channel + step < rows_.channels;
        ptx::copy_async<16, Shape::kReadsOnce>(&at(row, channel + step), from + step, inside);
      }
    }
  }

  __device__ __forceinline__ static float load_byte(const ConstHeadsView& view, int64_t offset) {
    const uint8_t bits = static_cast<const uint8_t*>(view.data)[offset];
    return view.dtype == DType::kI8 ? static_cast<float>(static_cast<int8_t>(bits)) : float{Float8E4M3{bits}};
  }

  template <class Load>
  __device__ __forceinline__ void copy_elements(int first, Load load_at) {
    static_assert(kChannelStep == kWarpSize);
    constexpr int kInFlight = 4;
#pragma unroll 1
    for (int row = threadIdx.x / kWarpSize; row < kRows; row += kInFlight * kWarps) {
      int64_t offsets[kInFlight];
      bool is_present[kInFlight];
#pragma unroll
      for (int index = 0; index < kInFlight; ++index) {
        offsets[index] = rows_.offset(row + index * kWarps);
        is_present[index] = rows_.has(row + index * kWarps);
      }
#pragma unroll 1
      for (int step = 0; step < channels_from(first); step += kWarpSize) {
        const int channel = step + threadIdx.x % kWarpSize;
        float values[kInFlight];
#pragma unroll
        for (int index = 0; index < kInFlight; ++index) {
          // Lanes outside read the tensor's first element, so that no branch keeps the loads apart.
          const bool inside = is_present[index] && first + channel < rows_.channels;
          const int64_t offset = offsets[index] + (first + channel) * rows_.view->channel_stride;
          const float value = load_at(inside ? offset : 0);
          values[index] = inside ? value : 0.F;
        }
#pragma unroll
        for (int index = 0; index < kInFlight; ++index) at(row + index * kWarps, channel) = values[index];
      }
    }
  }

  __device__ __forceinline__ void scale_channels(const VectorView& scale, int first, int channels) {
#pragma unroll 1
    for (int channel = threadIdx.x; channel < channels; channel += Shape::kThreads) {
      const auto factor = static_cast<float>(scale.real(first + channel));
#pragma unroll 4
      for (int row = 0; row < kRows; ++row) at(row, channel) *= factor;
    }
    __syncthreads();
  }

  std::byte* data_;
  Rows rows_;
  int chunk_ = -1;  // The first channel that the tile holds.
  const VectorView* scale_ = nullptr;
};

}  // namespace seqkern::cuda
