// The epilogue that scales a warp's sums and writes them to out, in any type and layout.
#pragma once

#include "cuda/matmul/hopper/panels.cuh"
#include "cuda/matmul/product.cuh"

namespace seqkern::cuda::matmul::hopper {

template <class Sum, int kWidth>
class Writer {
 public:
  __device__ __forceinline__ Writer(const Parameters& parameters, Panels panels, int first_row,
                                    NoOptions /*none*/)
      : parameters_(parameters), panels_(panels), first_row_(first_row) {}

  __device__ __forceinline__ void begin(const Tile& /*tile*/) const {}
  __device__ __forceinline__ void during(int /*step*/, int /*group*/) const {}

  __device__ __forceinline__ void write(Sum (&sums)[kWidth / 2], const Tile& tile) {
    const Results& out = parameters_.product.out;
    if (rows_left(tile) <= 0) return;
    if (out.dtype != DType::kI32) scale(sums, tile);
    if (out.dtype == DType::kBF16) {
      write_as<uint16_t>(sums, tile, [](float first, float second) { return pack<BFloat16>(first, second); });
    } else if (out.dtype == DType::kF16) {
      write_as<uint16_t>(sums, tile, [](float first, float second) { return pack<Float16>(first, second); });
    } else if (std::is_floating_point_v<Sum> || out.dtype == DType::kF32 || out.dtype == DType::kI32) {
      write_as<uint32_t>(sums, tile, [](float first, float second) { return float2{first, second}; });
    } else {
      write_as<uint8_t>(sums, tile, [is_signed = out.dtype == DType::kI8](float first, float second) {
        return uchar2{saturated_byte(first, is_signed), saturated_byte(second, is_signed)};
      });
    }
  }

  __device__ __forceinline__ void finish() const { Panels::finish(); }

 private:
  __device__ __forceinline__ int rows_left(const Tile& tile) const {
    return static_cast<int>(parameters_.product.loops.rows.inner.size.value) - tile.m - first_row_;
  }

  __device__ __forceinline__ int columns_left(const Tile& tile) const {
    return static_cast<int>(parameters_.product.loops.columns.inner.size.value) - tile.n;
  }

  // Leaves the bits of an f32 in each sum.
  __device__ __forceinline__ void scale(Sum (&sums)[kWidth / 2], const Tile& tile) const {
    const Results& out = parameters_.product.out;
    const MatmulLoops& loops = parameters_.product.loops;
    const auto multiply = [&](int index, float factor) {
      sums[index] = bits_as<Sum>(static_cast<float>(sums[index]) * factor);
    };
    const int64_t column_stride = loops.columns.inner.stride.scale;
    if (out.scales && column_stride != 0) {
      const float* scales = out.scales + tile.n * column_stride;
#pragma unroll
      for (int column = 0; column < kWidth / 4; ++column) {
        const int place = column / 2 * 8 + column % 2 + own_first_column();
        const float factor = __ldg(scales + min(place, columns_left(tile) - 1) * column_stride);
        multiply(column / 2 * 4 + column % 2, factor);
        multiply(column / 2 * 4 + column % 2 + 2, factor);
      }
    } else if (std::is_integral_v<Sum> || out.scales || out.scale != 1) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int row = tile.m + first_row_ + min(own_row(half), rows_left(tile) - 1);
        const float factor = scale_at(out, row * loops.rows.inner.stride.scale);
#pragma unroll
        for (int column = 0; column < kWidth / 4; ++column)
          multiply(column / 2 * 4 + column % 2 + 2 * half, factor);
      }
    }
  }

  template <class Bits, class Convert>
  __device__ __forceinline__ void write_as(const Sum (&sums)[kWidth / 2], const Tile& tile, Convert convert) {
    const Coordinates at = tile.coordinates(parameters_, 0);
#pragma unroll
    for (int first = 0; first < kWidth; first += kPanelColumns<Bits>) {
      if (first >= columns_left(tile)) break;
      const Panel& panel = panels_.fill<Bits>([&](int index) {
        const Sum* from = &sums[first / 2 + index];
        return convert(bits_as<float>(from[0]), bits_as<float>(from[1]));
      });
      if (parameters_.stores_boxes) {
        Panels::store(panel, parameters_.out, tile.m + first_row_, tile.n + first, at);
      } else {
        store_elements<Bits>(panel, tile, first);
      }
    }
  }

  template <class Bits>
  __device__ __forceinline__ void store_elements(const Panel& panel, const Tile& tile, int first) const {
    const Product& product = parameters_.product;
    const MatmulLoops& loops = product.loops;
    const int64_t row = tile.outer_row * loops.rows.inner.size.value + tile.m + first_row_;
    const int64_t column = tile.outer_column * loops.columns.inner.size.value + tile.n + first;
    Bits* corner = static_cast<Bits*>(product.out.data) + tile.part * product.part_stride +
                   offsets_in(loops, loops.batches, tile.batch).out + offsets_in(loops, loops.rows, row).out +
                   offsets_in(loops, loops.columns, column).out;
    const int columns = min(columns_left(tile) - first, kPanelColumns<Bits>);
    const int rows = min(rows_left(tile), kWarpRows);
#pragma unroll 1
    for (int place = lane(); place < columns; place += kWarpSize) {
      Bits* to = corner + place * loops.columns.inner.stride.out;
#pragma unroll 8
      for (int line = 0; line < rows; ++line, to += loops.rows.inner.stride.out) {
        *to = *reinterpret_cast<const Bits*>(panel.bytes + Panel::offset(line, place * sizeof(Bits)));
      }
    }
  }

  const Parameters& parameters_;
  Panels panels_;
  int first_row_;
};

}  // namespace seqkern::cuda::matmul::hopper
