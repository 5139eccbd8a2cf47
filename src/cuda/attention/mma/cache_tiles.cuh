// The forward's tiles of keys and values, where they have the queries' type or are converted on their way in.
// byte_cache.cuh has the same for tiles of 8 bits.
#pragma once

#include "cuda/attention/mma/shape.cuh"
#include "cuda/tile/shared_tile.cuh"

namespace seqkern::cuda::mma {

// The scale of an 8-bit row lies in its margin. A gap's is zero.
template <class Shape>
struct MarginScales {
  // Once, before the first fetch.
  template <class Tile>
  __device__ __forceinline__ static void fill(Tile& tile, const RowScales& scales) {
    if (scales.rows) return;
    for (int row = threadIdx.x; row < Shape::kColumns; row += Shape::kThreads)
      *reinterpret_cast<float*>(tile.margin(row)) = scales.all;
  }

  template <class Tile>
  __device__ __forceinline__ static void apply(const Tile& tile, typename Shape::Scores& scores) {
    scores.for_each([&](float& score, int, int column) {
      score *= *reinterpret_cast<const float*>(tile.margin(Shape::Scores::block_column(column)));
    });
  }
};

template <class Shape, class Walk>
class CacheTiles {
  using T = typename Shape::T;
  using Scores = typename Shape::Scores;
  using Result = typename Shape::Result;
  using Scales = MarginScales<Shape>;

 public:
  __device__ __forceinline__ CacheTiles(SharedMemory& memory, const Walk& walk, int first_channel)
      : walk_(walk), inputs_(walk.inputs), first_channel_(first_channel), keys_(memory), values_(memory) {
    if (!has_scales()) return;
    Scales::fill(keys_, inputs_.k_scale);
    Scales::fill(values_, inputs_.v_scale);
  }

  // Some time before the fetches of that tile.
  __device__ __forceinline__ void find(int /*key*/) {}

  __device__ __forceinline__ void fetch_keys(int key) {
    if (has_scales()) fetch_scales(keys_, inputs_.k_scale, key);
    keys_.fetch(walk_.columns(inputs_.k, key, inputs_.head_dim));
  }

  __device__ __forceinline__ void fetch_values(int key) {
    if (has_scales()) fetch_scales(values_, inputs_.v_scale, key);
    values_.fetch(walk_.columns(inputs_.v, key, inputs_.value_dim));
  }

  // Readies the queries, after their fetch and that of the first values.
  template <class Queries>
  __device__ __forceinline__ void prepare(Queries& queries) {
    if constexpr (Walk::kHasModifiers && sizeof(T) == 4) {
      if (inputs_.channel_scale) queries.apply_channel_scale(inputs_.channel_scale);
    }
  }

  // At the start of a step, before its tiles are awaited.
  __device__ __forceinline__ void clear_gaps(int key) {
    keys_.clear_gaps(walk_.columns(inputs_.k, key, inputs_.head_dim));
    values_.clear_gaps(walk_.columns(inputs_.v, key, inputs_.value_dim));
  }

  template <class Queries>
  __device__ __forceinline__ void multiply(Queries& queries, Scores& products) {
    queries.dot(keys_, products);
    if (has_scales()) Scales::apply(keys_, products);
  }

  // What the softmax rescales when it moves a reference.
  __device__ __forceinline__ Result& rescaled(Result& result) { return result; }

  // Returns the weights as they were rounded.
  __device__ __forceinline__ auto add_weighted(Scores& weights, Result& result) {
    if (has_scales()) Scales::apply(values_, weights);
    const auto rounded = as_weights<T>(weights);
    values_.add_weighted(rounded, first_channel_, result);
    return rounded;
  }

  __device__ __forceinline__ void finish(Result& /*result*/) {}

 private:
  __device__ __forceinline__ bool has_scales() const {
    return Shape::kConvertsBytes && Walk::kHasModifiers && inputs_.has_8_bit_keys();
  }

  template <class Tile>
  __device__ __forceinline__ void fetch_scales(Tile& tile, const RowScales& scales, int key) {
    const int row = threadIdx.x;
    if (!scales.rows || row >= Shape::kColumns) return;
    const auto rows = walk_.columns(scales.rows, key, 1);
    ptx::copy_async<sizeof(float)>(
        tile.margin(row), static_cast<const float*>(scales.rows.data) + rows.offset(row), rows.has(row));
  }

  const Walk& walk_;
  const AttentionInputs& inputs_;
  int first_channel_;
  SharedTile<Shape, Shape::kColumns, decltype(walk_.columns(inputs_.k, 0, 0))> keys_;
  decltype(keys_) values_;
};

}  // namespace seqkern::cuda::mma
