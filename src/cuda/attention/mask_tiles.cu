#include "cuda/attention/mask_tiles.h"

#include "backend/workspace.h"
#include "cuda/attention/pieces.h"
#include "cuda/attention/scores.cuh"
#include "cuda/launch_following.cuh"

namespace seqkern::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kSize = MaskTiles::kSize;

struct Extent {
  int64_t items;
  int64_t heads;
  int64_t rows;
  int64_t columns;

  explicit Extent(const AttentionInputs& inputs)
      : items(inputs.mask.batch_stride != 0 ? inputs.batch : 1),
        heads(inputs.mask.head_stride != 0 ? inputs.q_heads : 1),
        rows(inputs.mask.token_stride != 0 ? ceil_div(inputs.q_len, kSize) : 1),
        columns(inputs.mask.channel_stride != 0 ? ceil_div(inputs.k_len, kSize) : 1) {}

  SEQKERN_INLINE int64_t count() const { return items * heads * rows * columns; }
};

// The elements of the mask that a tile covers.
struct Elements {
  int64_t first;
  int rows;
  int columns;
};

// A word holds one element, or two, or four.
__device__ __forceinline__ TileKind kind_of_piece(uint4 piece, DType dtype) {
  const uint32_t any = piece.x | piece.y | piece.z | piece.w;
  const uint32_t all = piece.x & piece.y & piece.z & piece.w;
  if (dtype == DType::kBool) return (any != 0 ? kWholeTile : 0) | (all != 0x01010101 ? kHiddenTile : 0);
  const uint32_t hidden = dtype == DType::kF32 ? 0xFF800000 : dtype == DType::kF16 ? 0xFC00FC00 : 0xFF80FF80;
  const uint32_t magnitudes = dtype == DType::kF32 ? 0x7FFFFFFF : 0x7FFF7FFF;
  return (any != hidden || all != hidden ? kWholeTile : 0) | ((any & magnitudes) != 0 ? kHiddenTile : 0);
}

// A whole warp calls it. A bias is mixed from its first rows on, and no more of it is read.
__device__ TileKind kind_by_pieces(const ConstHeadsView& mask, Elements tile) {
  const int row_lanes = kSize * mask.element_size / sizeof(uint4);
  const int lane = threadIdx.x % kWarpSize;
  const int pass_rows = kWarpSize / row_lanes;
  const int piece = min(lane % row_lanes, tile.columns * mask.element_size / 16 - 1);
  const auto kind_of_row = [&](int row) {
    const int64_t offset = tile.first + min(row, tile.rows - 1) * mask.token_stride;
    const auto* start = static_cast<const char*>(mask.data) + offset * mask.element_size;
    return kind_of_piece(reinterpret_cast<const uint4*>(start)[piece], mask.dtype);
  };
  TileKind kind = __reduce_or_sync(kAllLanes, kind_of_row(lane / row_lanes));
  constexpr int kPassesAtOnce = 8;
  for (int row = pass_rows; row < tile.rows && kind != kMixedTile; row += kPassesAtOnce * pass_rows) {
#pragma unroll
    for (int pass = 0; pass < kPassesAtOnce; ++pass)
      kind |= kind_of_row(row + pass * pass_rows + lane / row_lanes);
    kind = __reduce_or_sync(kAllLanes, kind);
  }
  return kind;
}

// kLanes is 1, or a whole warp.
template <int kLanes>
__device__ TileKind kind_by_elements(const ConstHeadsView& mask, Elements tile) {
  constexpr int kRowsAtOnce = kLanes == 1 ? 1 : 8;
  TileKind kind = 0;
  for (int first_row = 0; first_row < tile.rows && kind != kMixedTile; first_row += kRowsAtOnce) {
    for (int column = threadIdx.x % kLanes; column < tile.columns; column += kLanes) {
#pragma unroll
      for (int row = 0; row < kRowsAtOnce; ++row) {
        const float bias =
            mask_bias(mask, tile.first + mask.offset(0, 0, min(first_row + row, tile.rows - 1), column));
        kind |= (bias != -INFINITY ? kWholeTile : 0) | (bias != 0 ? kHiddenTile : 0);
      }
    }
    if (kLanes > 1) kind = __reduce_or_sync(kAllLanes, kind);
  }
  return kind;
}

__device__ __forceinline__ bool is_outside_band(const AttentionInputs& inputs, int item, int query, int key) {
  const ConstHeadsView& mask = inputs.mask;
  const bool has_one_band =
      mask.batch_stride != 0 || !(inputs.visibility.kv_lengths || inputs.visibility.q_offsets);
  return has_one_band && mask.token_stride != 0 && mask.channel_stride != 0 &&
         inputs.pattern(item).keys_of_any({query, query + kSize}).intersect({key, key + kSize}).empty();
}

template <int kLanes>
__global__ void __launch_bounds__(kThreads) mask_tiles_kernel(const __grid_constant__ AttentionInputs inputs,
                                                              Extent extent, bool in_pieces, uint8_t* kinds) {
  ptx::follow_previous_kernel();
  const int64_t tile = (int64_t{blockIdx.x} * kThreads + threadIdx.x) / kLanes;
  if (tile >= extent.count()) return;
  const ConstHeadsView& mask = inputs.mask;
  const auto strip = static_cast<uint32_t>(tile / extent.columns);
  const uint32_t matrix = strip / static_cast<uint32_t>(extent.rows);
  const uint32_t item = matrix / static_cast<uint32_t>(extent.heads);
  const int query = (strip - matrix * extent.rows) * kSize;
  const int key = (tile - strip * extent.columns) * kSize;
  const auto covered = [](uint32_t first, uint32_t length, uint32_t block, int64_t stride) {
    return int2(first / block,
                stride == 0 ? 1 : (min(first + kSize, length) - 1) / block - first / block + 1);
  };
  const int2 rows = covered(query, inputs.q_len, inputs.mask_queries, mask.token_stride);
  const int2 columns = covered(key, inputs.k_len, inputs.mask_keys, mask.channel_stride);
  const Elements elements{mask.offset(item, matrix - item * extent.heads, rows.x, columns.x), rows.y,
                          columns.y};
  const TileKind kind = is_outside_band(inputs, item, query, key) ? kHiddenTile
                        : kLanes > 1 && in_pieces                 ? kind_by_pieces(mask, elements)
                                                                  : kind_by_elements<kLanes>(mask, elements);
  if (threadIdx.x % kLanes == 0) kinds[tile] = kind;
}

}  // namespace

MaskTiles MaskTiles::of(const AttentionInputs& inputs) {
  if (!inputs.mask) return {};
  const Extent extent(inputs);
  const int64_t matrix = extent.rows * extent.columns;
  return {inputs.mask_tiles,
          extent.items > 1 ? extent.heads * matrix : 0,
          extent.heads > 1 ? matrix : 0,
          static_cast<int>(extent.rows > 1 ? extent.columns : 0),
          extent.columns > 1 ? 1 : 0,
          static_cast<int>(inputs.q_len),
          static_cast<int>(inputs.k_len)};
}

size_t mask_tiles_size(const AttentionInputs& inputs) {
  WorkspaceCarver carver;
  carver.take<uint8_t>(inputs.mask ? Extent(inputs).count() : 0);
  return carver.size();
}

void look_through_mask(const Queue& queue, AttentionInputs& inputs, std::byte* workspace) {
  if (!inputs.mask) return;
  auto* kinds = reinterpret_cast<uint8_t*>(workspace);
  const Extent extent(inputs);
  const bool has_few_elements =
      ceil_div(kSize, inputs.mask_queries) * ceil_div(kSize, inputs.mask_keys) <= 16;
  const bool in_pieces = inputs.mask_keys == 1 && has_whole_pieces(inputs.mask, inputs.k_len);
  launch_following(queue, has_few_elements ? mask_tiles_kernel<1> : mask_tiles_kernel<kWarpSize>,
                   {ceil_div(extent.count() * (has_few_elements ? 1 : kWarpSize), kThreads), kThreads},
                   inputs, extent, in_pieces, kinds);
  inputs.mask_tiles = kinds;
}

}  // namespace seqkern::cuda
