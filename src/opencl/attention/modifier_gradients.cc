#include "opencl/attention/modifier_gradients.h"

#include <array>

#include "opencl/attention/parameters.h"

namespace seqkern::opencl::attention {
namespace {

constexpr const char* kPath = "attention/modifier_gradients.cl";
constexpr Tile kTile = kSmallTile;

// Twice those that fill the device, since the band leaves some much more to do than others.
int64_t wanted_groups(const DeviceInfo& device) {
  return int64_t{2} * device.compute_units * kTile.groups_per_unit;
}

using Shape = std::array<int64_t, 4>;

int64_t product(const Shape& shape) { return shape[0] * shape[1] * shape[2] * shape[3]; }

// The sizes of dmask, given those of the scores.
Shape without_broadcasts(Shape sizes, const HeadsView& dmask) {
  const Shape strides{dmask.batch_stride, dmask.head_stride, dmask.token_stride, dmask.channel_stride};
  for (size_t axis = 0; axis < sizes.size(); ++axis) sizes[axis] = strides[axis] == 0 ? 1 : sizes[axis];
  return sizes;
}

Shape mask_shape(const AttentionBackwardProblem& problem) {
  return without_broadcasts({problem.batch, problem.q_heads, problem.q_len, problem.k_len}, problem.dmask);
}

// By axis: items, heads, tiles of queries and tiles of keys. Of each pair one is 1.
struct Axes {
  Shape owned = {}, summed = {};
  int64_t parts = 0;
  int64_t part_stride = 0;

  int64_t partials() const { return parts > 1 ? parts * part_stride : 0; }
};

Axes axes_of(const AttentionBackwardProblem& problem, const DeviceInfo& device) {
  if (!problem.dmask) return {};
  const Shape tiles{problem.batch, problem.q_heads, ceil_div(problem.q_len, kTile.rows),
                    ceil_div(problem.k_len, kTile.columns)};
  Axes axes{.owned = without_broadcasts(tiles, problem.dmask), .part_stride = product(mask_shape(problem))};
  for (size_t axis = 0; axis < tiles.size(); ++axis) axes.summed[axis] = tiles[axis] / axes.owned[axis];
  axes.parts = clamped(wanted_groups(device) / product(axes.owned), 1, product(axes.summed));
  return axes;
}

struct Diagonals {
  int64_t items = 0;
  int32_t near = 0;  // Those from -near to near may hold distances within the bias's reach.
  int32_t far = 0;   // The owners of all others, on each side.
  int32_t item_parts = 0;
  int32_t query_parts = 0;

  int64_t owners() const { return 2 * (int64_t{near} + far) + 1; }
  int64_t groups(int64_t heads) const { return heads * item_parts * query_parts * owners(); }
  int64_t partials(int64_t heads) const { return groups(heads) * (kTile.rows + kTile.columns + 1); }
};

Diagonals diagonals_of(const AttentionBackwardProblem& problem, const DeviceInfo& device) {
  constexpr int64_t kMostFarOwners = 32;
  // Short sequences leave most owners idle, so they get more parts, up to a limit on the partial results.
  constexpr int64_t kMostIdleness = 16;
  if (!problem.ddistance_bias) return {};
  const auto of_one = [&](int64_t tokens) {
    return problem.packing ? ceil_div(tokens, problem.batch) : tokens;
  };
  const int64_t near = ceil_div(problem.distance_bias.reach, kTile.columns);
  const int64_t longest = ceil_div(greater(problem.q_len, problem.k_len), kTile.columns);
  Diagonals diagonals{problem.batch, static_cast<int32_t>(near),
                      static_cast<int32_t>(clamped(longest - near, 1, kMostFarOwners))};
  const int64_t busy = clamped(ceil_div(of_one(problem.k_len), kTile.columns),
                               ceil_div(diagonals.owners(), kMostIdleness), diagonals.owners());
  const int64_t parts = ceil_div(wanted_groups(device), problem.q_heads * busy);
  diagonals.item_parts = static_cast<int32_t>(lesser(parts, problem.batch));
  diagonals.query_parts =
      static_cast<int32_t>(lesser(parts / diagonals.item_parts, ceil_div(of_one(problem.q_len), kTile.rows)));
  return diagonals;
}

// A dense view of one part.
HeadsView part_view(float* partials, const Shape& shape) {
  Shape strides{};
  for (int64_t axis = 3, size = 1; axis >= 0; size *= shape[axis--])
    strides[axis] = shape[axis] > 1 ? size : 0;
  return {partials, DType::kF32, sizeof(float), strides[0], strides[1], strides[2], strides[3]};
}

}  // namespace

int64_t modifier_partials(const AttentionBackwardProblem& problem, const DeviceInfo& device) {
  return greater(axes_of(problem, device).partials(),
                 diagonals_of(problem, device).partials(problem.q_heads));
}

void launch_modifier_gradients(const Queue& queue, const AttentionBackwardProblem& problem,
                               const Prepared& prepared) {
  if (!problem.dmask && !problem.ddistance_bias) return;
  const Sweep like_dq{.inputs = &problem, .quantity = Quantity::kDq, .result = {}, .dout = problem.dout};
  const Extent extent = extent_of(like_dq);
  const Parameters parameters = parameters_of(like_dq, extent, whole_rows(extent, kTile, 1));
  const auto sum = [&](int64_t groups, const Axes& axes, const Diagonals& diagonals,
                       const HeadsView& result) {
    launch_tiles(queue, kPath, "sum_modifier_gradient", kTile, groups, problem, parameters, prepared,
                 problem.q, problem.k, problem.dout, problem.v, prepared.query_terms, axes, diagonals,
                 result);
  };
  const auto join = [&](const char* kernel_name, int64_t groups, const auto&... values) {
    queue.launch(tile_program(kPath, kTile, problem, parameters, queue.device()), kernel_name,
                 {groups, kTile.group_size()}, prepared.partials, values...);
  };
  if (problem.dmask) {
    const Axes axes = axes_of(problem, queue.device());
    const Shape shape = mask_shape(problem);
    sum(product(axes.owned) * axes.parts, axes, {},
        axes.parts > 1 ? part_view(prepared.partials, shape) : problem.dmask);
    if (axes.parts > 1)
      join("join_mask_parts", ceil_div(axes.part_stride, kTile.group_size()), axes, shape, problem.dmask);
  }
  if (const HeadsView& table = problem.ddistance_bias) {
    const Diagonals diagonals = diagonals_of(problem, queue.device());
    sum(diagonals.groups(problem.q_heads), {}, diagonals, {prepared.partials});
    const int64_t rows = table.head_stride == 0 ? 1 : problem.q_heads;
    join("join_distances", rows * problem.distance_bias.columns(), diagonals,
         static_cast<int32_t>(problem.distance_bias.reach), problem.q_heads / rows, table);
  }
}

}  // namespace seqkern::opencl::attention
