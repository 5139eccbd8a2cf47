// A warp's two products with the tiles of its stream.
#pragma once

#include <cstdint>

#include "cuda/attention/warp_decode/queries.cuh"
#include "cuda/attention/warp_decode/stream.cuh"

namespace seqkern::cuda::warp_decode {

template <class Shape>
class Products {
  using Scores = typename Shape::Scores;
  using Result = typename Shape::Result;
  using Tile = typename Stream<Shape>::Tile;

 public:
  __device__ __forceinline__ static void multiply(const QueryTile<Shape>& queries,
                                                  const Stream<Shape>& stream, int stage, Scores& products) {
    const Tile tile = stream.tile(stage, kKeys);
    if constexpr (Shape::kHasBytes) {
      tile.template add_dot_products<QueryTile<Shape>::kPitch>(queries.data(), products);
      products.for_each([&](float& product, int row, int) { product *= queries.unit(warp_row(row)); });
      apply_scales(stream.scales(stage, kKeys), products);
    } else {
      add_dot_products<typename Shape::T, Tile::kPitch, false>(products, queries.data(), tile.data(),
                                                               Shape::kChannels);
    }
  }

  // What the softmax rescales when it moves a reference.
  __device__ __forceinline__ auto& rescaled(Result& result) {
    if constexpr (Shape::kHasBytes) {
      return units_;
    } else {
      return result;
    }
  }

  // `spoiled` has a bit for each value that may hold NaN, which its weight of zero would not remove. Returns
  // the weights as they were rounded.
  __device__ __forceinline__ auto add_weighted(const Stream<Shape>& stream, int stage, uint32_t spoiled,
                                               Scores& weights, Result& result) {
    const Tile tile = stream.tile(stage, kValues);
    if (spoiled != 0) {
      if (spoiled >> lane_index() & 1) {
#pragma unroll 1
        for (int byte = 0; byte < Shape::kRowBytes; byte += 16)
          *reinterpret_cast<uint4*>(tile.data() + lane_index() * Tile::kPitch + byte) = {};
        stream.scales(stage, kValues)[lane_index()] = 0;
      }
      __syncwarp();
    }
    if constexpr (Shape::kHasBytes) {
      apply_scales(stream.scales(stage, kValues), weights);
      units_.admit(weights, result);
    }
    const auto rounded = as_weights<typename Shape::T>(weights);
    if constexpr (Shape::kHasBytes) {
      tile.add_weighted(rounded, result);
    } else {
      add_weighted_rows<Tile::kPitch>(result, rounded, tile.data(), Shape::kChannels);
    }
    return rounded;
  }

  // Writes the lane's part of its first or second row.
  __device__ __forceinline__ void store(Result& result, int row, float* to) const {
    if constexpr (Shape::kHasBytes) {
      // Of every 16 channels, one fragment has the even and the next the odd.
#pragma unroll
      for (int column = 0; column < Result::kLaneColumns; column += 4) {
        const auto at = [&](int index) { return result.at(row, column + index) * units_[row]; };
        reinterpret_cast<float4*>(to)[column + lane_index() % 4] = {at(0), at(2), at(1), at(3)};
      }
    } else {
#pragma unroll
      for (int column = 0; column < Result::kLaneColumns; column += 2)
        *reinterpret_cast<float2*>(to + Result::block_column(column)) = {result.at(row, column),
                                                                         result.at(row, column + 1)};
    }
  }

 private:
  __device__ __forceinline__ static void apply_scales(const float* scales, Scores& scores) {
    scores.for_each([&](float& score, int, int column) { score *= scales[Scores::block_column(column)]; });
  }

  WeightUnits<Scores> units_;
};

}  // namespace seqkern::cuda::warp_decode
