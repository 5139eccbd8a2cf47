#include "opencl/fill.h"

#include <array>
#include <bit>

#include "core/integers.h"

namespace seqkern::opencl {

void fill(const Queue& queue, const Tensor& tensor, float value) {
  std::array<int64_t, 4> shape{1, 1, 1, 1};
  int64_t count = 1;
  for (int axis = 0; axis < tensor.rank(); ++axis) count *= shape[axis] = tensor.size(axis);
  const auto group_size = static_cast<int>(lesser(256, queue.device().max_group_size));
  queue.launch(Program("fill.cl"), "fill", {ceil_div(count, group_size), group_size}, heads_view(tensor),
               shape, count, value, std::bit_cast<uint64_t>(double{value}));
}

}  // namespace seqkern::opencl
