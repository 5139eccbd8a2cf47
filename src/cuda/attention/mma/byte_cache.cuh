// The forward's tiles of 8-bit keys and values, with the functions of cache_tiles.cuh.
#pragma once

#include "cuda/attention/mma/cache_tiles.cuh"
#include "cuda/attention/mma/walks.cuh"
#include "cuda/tile/byte_tile.cuh"
#include "cuda/tile/byte_units.cuh"

namespace seqkern::cuda::mma {

// One walk for keys in pages and in order. It finds a row once, for its key, its value and their scales.
template <class Shape>
struct ByteWalk : PagedWalk<Shape> {
  struct Row {
    PageTable::Place place;
    bool is_wanted;
  };

  // A single warp with a sequence's only tile of queries meets all its pages anyway.
  bool meets_all_pages;
  mutable bool has_missed = false;

  __device__ __forceinline__ bool is_paged() const { return this->table.entries != nullptr; }

  __device__ __forceinline__ float validity() const {
    if (is_paged() && !meets_all_pages) return PagedWalk<Shape>::validity();
    return __any_sync(kAllLanes, has_missed) ? NAN : KeyWalk<Shape>::validity();
  }

  // Nothing here waits for the table.
  __device__ __forceinline__ Row find(int key) const {
    const Span& sequence = this->sequence;
    Row row{this->table.place(sequence.index, key, is_paged() && key < this->end),
            key_gaps(this->inputs, sequence, this->kv_head).spare(key, key < this->end)};
    if (!is_paged()) row.place.token = key;
    return row;
  }

  // Null for a gap, and for a page that is not in the pool.
  template <class T>
  __device__ __forceinline__ const T* address(const ConstHeadsView& view, const Row& row) const {
    const auto [page, token] = row.place;
    const T* start = static_cast<const T*>(view.data) +
                     view.offset(is_paged() ? page : this->sequence.k_origin, this->kv_head, token);
    const bool exists = !is_paged() | this->table.is_in_pool(page);
    has_missed |= meets_all_pages & row.is_wanted & !exists;
    return row.is_wanted & exists ? start : nullptr;
  }
};

template <class Shape, class Walk>
class ByteCache {
  using Scores = typename Shape::Scores;
  using Result = typename Shape::Result;
  using Scales = MarginScales<Shape>;
  using Keys = ByteTile<Shape, Shape::kColumns, Shape::kChannels>;

 public:
  __device__ __forceinline__ ByteCache(SharedMemory& memory, const Walk& walk, int first_channel)
      : walk_(walk),
        inputs_(walk.inputs),
        keys_(memory.take(keys_.kBytes), inputs_.k.dtype),
        values_(memory.take(values_.kBytes), inputs_.k.dtype, first_channel) {
    Scales::fill(keys_, inputs_.k_scale);
    Scales::fill(values_, inputs_.v_scale);
  }

  __device__ __forceinline__ void find(int key) {
#pragma unroll
    for (int own = 0; own < Keys::kOwnRows; ++own) rows_[own] = walk_.find(key + Keys::own_row(own));
  }

  __device__ __forceinline__ void clear_gaps(int /*key*/) {}

  __device__ __forceinline__ void fetch_keys(int /*key*/) {
    fetch(keys_, inputs_.k, inputs_.head_dim, inputs_.k_scale);
  }

  __device__ __forceinline__ void fetch_values(int /*key*/) {
    fetch(values_, inputs_.v, inputs_.value_dim, inputs_.v_scale);
  }

  // Turns the queries into f16, with their channels in the order of a ByteTile's products.
  template <class Queries>
  __device__ __forceinline__ void prepare(Queries& queries) {
    await_tiles<1>();
    const bool is_f16 = inputs_.dtype == DType::kF16;
    const int place = threadIdx.x % Scores::kLanesPerRow;
#pragma unroll
    for (int row = 0; row < Scores::kLaneRows; ++row) {
      query_units_[row] = 1;
      if (Scores::block_row(row, threadIdx.x / kWarpSize * kWarpSize) >= walk_.row_count)
        continue;  // All zeros.
      auto* pairs = reinterpret_cast<uint32_t*>(queries.row(Scores::block_row(row)));
      const auto four_at = [&](int channel) {
        const uint2 own = reinterpret_cast<const uint2*>(pairs + channel / 2)[place];
        const float2 low = is_f16 ? unpack<Float16>(own.x) : unpack<BFloat16>(own.x);
        const float2 high = is_f16 ? unpack<Float16>(own.y) : unpack<BFloat16>(own.y);
        return float4{low.x, low.y, high.x, high.y};
      };
      float largest = 0;
#pragma unroll 4
      for (int channel = 0; channel < Shape::kChannels; channel += 16) {
        const float4 four = four_at(channel);
        largest =
            fmaxf(fmaxf(largest, fmaxf(fabsf(four.x), fabsf(four.y))), fmaxf(fabsf(four.z), fabsf(four.w)));
      }
      const QueryUnit unit(maximum_over_lanes(largest, Scores::kLanesPerRow));
      query_units_[row] = unit.value();
#pragma unroll 4
      for (int channel = 0; channel < Shape::kChannels; channel += 16) {
        const float4 four = four_at(channel);
        __syncwarp();
        pairs[channel / 2 + place] = unit.in_units(four.x, four.y);
        pairs[channel / 2 + place + 4] = unit.in_units(four.z, four.w);
      }
    }
  }

  template <class Queries>
  __device__ __forceinline__ void multiply(Queries& queries, Scores& products) {
    keys_.template add_dot_products<Queries::kPitch>(queries.row(threadIdx.x / kWarpSize * 16 * Shape::kM),
                                                     products);
    products.for_each([&](float& product, int row, int) { product *= query_units_[row]; });
    Scales::apply(keys_, products);
  }

  __device__ __forceinline__ WeightUnits<Scores>& rescaled(Result& /*result*/) { return weight_units_; }

  __device__ __forceinline__ auto add_weighted(Scores& weights, Result& result) {
    Scales::apply(values_, weights);
    weight_units_.admit(weights, result);
    const auto rounded = as_weights<Float16>(weights);
    values_.add_weighted(rounded, result);
    return rounded;
  }

  __device__ __forceinline__ void finish(Result& result) {
    values_.put_in_order(result);
    result.for_each([&](float& value, int row, int) { value *= weight_units_[row]; });
  }

 private:
  template <class Tile>
  __device__ __forceinline__ void fetch(Tile& tile, const ConstHeadsView& view, int64_t channels,
                                        const RowScales& scales) {
    const void* starts[Keys::kOwnRows];
#pragma unroll
    for (int own = 0; own < Keys::kOwnRows; ++own) {
      starts[own] = walk_.template address<std::byte>(view, rows_[own]);
      if (scales.rows && threadIdx.x % kWarpSize < Shape::kColumns * kWarpSize / Shape::kThreads) {
        const float* scale = walk_.template address<float>(scales.rows, rows_[own]);
        ptx::copy_async<sizeof(float)>(tile.margin(Keys::own_row(own)), scale, scale != nullptr);
      }
    }
    tile.fetch(starts, static_cast<int>(channels));
  }

  const Walk& walk_;
  const AttentionInputs& inputs_;
  typename Walk::Row rows_[Keys::kOwnRows];
  Keys keys_;
  ByteTile<Shape, Shape::kColumns, Shape::kSlice> values_;
  float query_units_[Scores::kLaneRows];
  WeightUnits<Scores> weight_units_;
};

}  // namespace seqkern::cuda::mma
