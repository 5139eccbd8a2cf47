// The direct kernel of gpu/matmul/plans.h.
#include "cuda/matmul/families.h"
#include "cuda/matmul/product.cuh"

namespace seqkern::cuda::matmul {
namespace {

constexpr int kThreads = 128;

// A step of kLines rows of x, or columns of y. What does not exist is zero.
template <class T, int kLines, bool kByVectors>
class Square {
 public:
  __device__ __forceinline__ Square(const T* origin, const QuadReading& reading, int lines, int terms) {
    const int quads = reading.along_depth ? lines : terms;
    const int elements = reading.along_depth ? terms : lines;
#pragma unroll
    for (int quad = 0; quad < kLines; ++quad) {
      quads_[quad] = Quad<T>::template load<kByVectors>(origin + quad * reading.quad_stride, reading,
                                                        quad < quads ? elements : 0);
    }
  }

  // Apart from the loading, so that all loads of a step are under way at once.
  __device__ __forceinline__ void widen(SumOf<T> (&to)[kLines][kQuad], const QuadReading& reading,
                                        DType dtype) const {
    const auto arrange = [&](bool along_depth) {
#pragma unroll
      for (int line = 0; line < kLines; ++line) {
#pragma unroll
        for (int term = 0; term < kQuad; ++term) {
          to[line][term] = along_depth ? quads_[line].at(term, dtype) : quads_[term % kLines].at(line, dtype);
        }
      }
    };
    kLines == 1 || reading.along_depth ? arrange(true) : arrange(false);
  }

 private:
  Quad<T> quads_[kLines];
};

// The simple case has vectors in both operands, and no scales by k.
template <class T, bool kSimple, int kRows>
__device__ __forceinline__ void add_step(SumOf<T> (&sums)[kRows][kQuad], const Product& product,
                                         const QuadAccess& access, const LoopOffsets& at, int rows,
                                         int columns, int terms) {
  const Square<T, kRows, kSimple> x(static_cast<const T*>(product.x) + at.x, access.x, rows, terms);
  const Square<T, kQuad, kSimple> y(static_cast<const T*>(product.y) + at.y, access.y, columns, terms);
  SumOf<T> left[kRows][kQuad];
  SumOf<T> right[kQuad][kQuad];
  x.widen(left, access.x, product.x_dtype);
  y.widen(right, access.y, product.y_dtype);
  if (!kSimple && std::is_floating_point_v<SumOf<T>> && product.term_scales) {
#pragma unroll
    for (int term = 0; term < kQuad; ++term) {
      const float scale =
          term < terms ? product.term_scales[at.scale + term * product.loops.depth.inner.stride.scale] : 0;
#pragma unroll
      for (int row = 0; row < kRows; ++row) left[row][term] *= scale;
    }
  }
#pragma unroll
  for (int row = 0; row < kRows; ++row) {
#pragma unroll
    for (int column = 0; column < kQuad; ++column) {
#pragma unroll
      for (int term = 0; term < kQuad; ++term) sums[row][column] += left[row][term] * right[column][term];
    }
  }
}

template <class T, int kRows>
__global__ void __launch_bounds__(kThreads, kRows == 1 ? 8 : 5)
    direct_kernel(const __grid_constant__ Product product, const __grid_constant__ DirectPlan::Work work) {
  const MatmulLoops& loops = product.loops;
  const int lanes = 1 << work.lane_bits;
  const int lane = threadIdx.x & (lanes - 1);
  int64_t index = (int64_t{blockIdx.x} * kThreads + threadIdx.x) >> work.lane_bits;
  const bool writes = index < work.groups && lane == 0;
  index = lesser(index, work.groups - 1);

  const int64_t column = take_place(index, work.column_quads) * kQuad;
  const int64_t row = kRows == 1 ? 0 : take_place(index, work.row_quads) * kQuad;
  LoopOffsets origin = offsets_in(loops, loops.batches, take_place(index, work.batches)) +
                       loops.rows.inner.stride * row + loops.columns.inner.stride * column;
  const int64_t part = index;
  origin.out += part * product.part_stride;
  const int rows = lesser(loops.rows.count - row, kRows);
  const int columns = lesser(loops.columns.count - column, kQuad);

  SumOf<T> sums[kRows][kQuad] = {};
  const Loop& k = loops.depth.inner;
  const int64_t end = lesser((part + 1) * product.steps_per_part, work.steps);
  // In runs along k, which 32 bits can count.
  constexpr int kLongestRun = 1 << 30;
  for (int64_t step = part * product.steps_per_part + lane; step < end;) {
    int64_t outer = step;
    const int64_t first = take_place(outer, work.k_steps) * kQuad;
    LoopOffsets at = origin + offsets_in(loops, loops.depth, outer * k.size.value + first);
    int terms = lesser(lesser(k.size.value - first, (end - step) * kQuad), kLongestRun);
    step += (ceil_div(terms, kQuad) + lanes - 1) & -lanes;
    const auto add_run = [&](auto is_simple) {
#pragma unroll 1
      for (; terms > 0; terms -= lanes * kQuad, at = at + k.stride * (lanes * kQuad)) {
        add_step<T, decltype(is_simple)::value>(sums, product, work.access, at, rows, columns, terms);
      }
    };
    const bool is_simple = work.access.x.by_vectors && work.access.y.by_vectors && !product.term_scales;
    is_simple ? add_run(std::true_type{}) : add_run(std::false_type{});
  }

#pragma unroll 1
  for (int distance = 1; distance < lanes; distance *= 2) {
#pragma unroll
    for (int place = 0; place < kRows * kQuad; ++place) {
      SumOf<T>& sum = sums[place / kQuad][place % kQuad];
      sum += __shfl_xor_sync(kAllLanes, sum, distance);
    }
  }
#pragma unroll
  for (int place = 0; place < kRows; ++place) {
    if (!writes || place >= rows) return;
    store_quad(product, origin + loops.rows.inner.stride * place, sums[place], columns,
               work.access.stores_vectors);
  }
}

}  // namespace

size_t direct_workspace(const MatmulProblem& problem, const DeviceInfo& device) {
  const DirectPlan plan(problem, device.multiprocessors);
  return plan.split.workspace_size(plan.loops);
}

void launch_direct(const Queue& queue, const MatmulProblem& problem, std::byte* workspace) {
  const DirectPlan plan(problem, queue.device.multiprocessors);
  const DirectPlan::Work work = plan.work();
  with_operand_type(problem.x_dtype, [&]<class T>(T) {
    launch(queue, plan.problem.m.size == 1 ? direct_kernel<T, 1> : direct_kernel<T, kQuad>,
           {ceil_div(work.groups * plan.lanes, kThreads), kThreads},
           make_product(plan.problem, plan.loops, plan.split, workspace), work);
  });
  add_parts(queue, plan.problem, plan.loops, plan.split, workspace);
}

}  // namespace seqkern::cuda::matmul
