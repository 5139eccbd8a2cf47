// A warp computes 16 x 16 results on the tensor cores, from registers loaded straight from global memory.
//
// A product does not care in which order it takes rows, columns or terms, if both operands agree. So index
// 4 * (p / 2) + 2 * h + p % 2 of a block stands at place p of the instruction's half h, which gives every
// lane four neighbours of a row: one load or store of 8 bytes.
#include "cuda/divisor.h"
#include "cuda/matmul/families.h"
#include "cuda/matmul/product.cuh"
#include "cuda/ptx/mma.cuh"

namespace seqkern::cuda::matmul {
namespace {

constexpr int kWarps = 4;
constexpr int kSide = 16;
constexpr int kGoodBundle = 2;  // With four, the registers leave room for too few warps.

struct Work {
  QuadAccess access;
  Divisor column_blocks;
  Divisor row_blocks;
  Divisor batches;
  Divisor k_blocks;
  int steps;
  int blocks;
  int matrices;
};

// A warp does so little that finding its elements takes most of its time. So there is a kernel for the simple
// case: vectors throughout, 32-bit offsets within a matrix, one run of k, and results of the operands' type
// under one scale. Where it has matrices to spare, a warp takes the same block of kBundle neighbouring ones.
template <bool kSimple>
using Offset = std::conditional_t<kSimple, int, int64_t>;

// Four matrices of 8 x 8, by the half of the lines and the half of the neighbours.
struct Block {
  uint32_t halves[2][2];
};

// Rows of x that run along k are never neighbours in a lane. They stay `in_order`, so that each half of the
// results is one piece of memory.
__device__ __forceinline__ int lane_line(int half, bool in_order) {
  const int place = threadIdx.x % kWarpSize / 4;
  return in_order ? half * 8 + place : place / 2 * 4 + half * 2 + place % 2;
}

__device__ __forceinline__ int lane_element() { return threadIdx.x % 4 * kQuad; }

// What lies past `others` rows or columns, or past `terms`, is zero.
template <bool kSimple, class T>
__device__ __forceinline__ Block load_block(const T* origin, const QuadReading& reading, int others,
                                            int terms, bool in_order) {
  const int lines = reading.along_depth ? others : terms;
  const int elements = (reading.along_depth ? terms : others) - lane_element();
  const Offset<kSimple> element_stride = kSimple ? 1 : reading.element_stride;
  const Offset<kSimple> line_stride = reading.quad_stride;
  Block block;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int line = lane_line(half, in_order);
    const T* first = origin + (line * line_stride + lane_element() * element_stride);
    const auto quad = Quad<T>::template load<kSimple>(first, reading, line < lines ? elements : 0);
    block.halves[half][0] = quad.words[0];
    block.halves[half][1] = quad.words[1];
  }
  return block;
}

template <int kCount>
__device__ __forceinline__ void transpose(Block (&blocks)[kCount]) {
#pragma unroll
  for (Block& block : blocks) {
    const Block old = block;
#pragma unroll
    for (int index = 0; index < 4; ++index) {
      asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;"
                   : "=r"(block.halves[index % 2][index / 2])
                   : "r"(old.halves[index / 2][index % 2]));
    }
  }
}

template <class T, bool kSimple, int kBundle = 1>
__global__ void __launch_bounds__(kWarps* kWarpSize, kBundle > 1 ? 8
                                                     : kSimple   ? 16
                                                                 : 12)
    tiny_kernel(const __grid_constant__ Product product, const __grid_constant__ Work work) {
  const MatmulLoops& loops = product.loops;
  const QuadAccess& access = work.access;
  const auto times = [](int index, int64_t stride) { return index * static_cast<Offset<kSimple>>(stride); };
  const int block = __shfl_sync(kAllLanes, blockIdx.x * kWarps + threadIdx.x / kWarpSize, 0);
  if (block >= work.blocks) return;
  const int column = block % work.column_blocks * kSide;
  const int row = block / work.column_blocks % work.row_blocks * kSide;
  const int matrix = block / work.column_blocks / work.row_blocks * kBundle;
  const int part = kSimple ? 0 : matrix / work.batches;
  const int rows = static_cast<int>(loops.rows.count) - row;
  const int columns = static_cast<int>(loops.columns.count) - column;
  const LoopOffsets origin = offsets_in(loops, loops.batches, matrix - part * work.batches.value());
  const auto* x = static_cast<const T*>(product.x) + origin.x + times(row, loops.rows.inner.stride.x);
  const auto* y = static_cast<const T*>(product.y) + origin.y + times(column, loops.columns.inner.stride.y);

  // Past the last matrix it repeats that one.
  const auto apart = [&](int member) {
    return loops.batches.inner.stride * (member == 0 ? 0 : min(member, work.matrices - 1 - matrix));
  };

  float sums[kBundle][2][4] = {};  // By the half of the columns.
  const Loop& k = loops.depth.inner;
  const int steps_per_part = product.steps_per_part;
  const int end = kSimple ? work.steps : min((part + 1) * steps_per_part, work.steps);
#pragma unroll 1
  for (int step = part * steps_per_part; step < end; ++step) {
    const int first = (kSimple ? step : step % work.k_blocks) * kSide;
    const int terms = static_cast<int>(k.size.value) - first;
    const LoopOffsets at = kSimple
                               ? LoopOffsets{times(first, k.stride.x), times(first, k.stride.y)}
                               : offsets_in(loops, loops.depth, step / work.k_blocks * k.size.value + first);
    Block a[kBundle];
    Block b[kBundle];
#pragma unroll
    for (int member = 0; member < kBundle; ++member) {
      a[member] =
          load_block<kSimple>(x + at.x + apart(member).x, access.x, rows, terms, access.x.along_depth);
      b[member] = load_block<kSimple>(y + at.y + apart(member).y, access.y, columns, terms, false);
    }
    if (!access.x.along_depth) transpose(a);
    if (!access.y.along_depth) transpose(b);
#pragma unroll
    for (int member = 0; member < kBundle; ++member) {
      const auto& [upper, lower] = a[member].halves;
      const uint32_t left[4] = {upper[0], lower[0], upper[1], lower[1]};
      for (int half = 0; half < 2; ++half)
        ptx::mma<T>(sums[member][half], left, b[member].halves[half][0], b[member].halves[half][1]);
    }
  }

#pragma unroll
  for (int index = 0; index < 2 * kBundle; ++index) {
    const int member = index / 2;
    const int half = index % 2;
    const int own_row = lane_line(half, access.x.along_depth);
    if (own_row >= rows || lane_element() >= columns) continue;
    const auto& [left, right] = sums[member];
    const float line[kQuad] = {left[2 * half], left[2 * half + 1], right[2 * half], right[2 * half + 1]};
    if constexpr (kSimple) {
      const float scale = product.out.scale;
      T* out = static_cast<T*>(product.out.data) + origin.out + apart(member).out;
      __stwb(reinterpret_cast<uint2*>(
                 out + (times(row + own_row, loops.rows.inner.stride.out) + column + lane_element())),
             narrowed<T>({line[0] * scale, line[1] * scale, line[2] * scale, line[3] * scale}));
    } else {
      LoopOffsets at = origin + loops.rows.inner.stride * (row + own_row) +
                       loops.columns.inner.stride * (column + lane_element());
      at.out += part * product.part_stride;
      store_quad(product, at, line, columns - lane_element(), access.stores_vectors);
    }
  }
}

bool is_simple(const MatmulProblem& problem, const Product& product, const QuadAccess& access) {
  const auto is_near = [](const MatmulAxis& axis) {
    const auto& [x, y, out] = axis.stride;
    return (axis.size + kSide) * greater(greater(std::abs(x), std::abs(y)), std::abs(out)) < INT32_MAX / 2;
  };
  return access.x.by_vectors && access.y.by_vectors && access.stores_vectors && problem.sums.rank == 0 &&
         product.out.dtype == problem.x_dtype && !product.out.scales && is_near(problem.m) &&
         is_near(problem.n) && is_near(problem.k);
}

struct TinyPlan {
  MatmulLoops loops;
  int64_t blocks;
  int64_t steps;
  DepthSplit split;

  TinyPlan(const MatmulProblem& problem, const DeviceInfo& device)
      : loops(problem, SharedAxes::kBatched),
        blocks(loops.batches.count * ceil_div(problem.m.size, kSide) * ceil_div(problem.n.size, kSide)),
        steps(problem.sums.count() * ceil_div(problem.k.size, kSide)),
        split(loops, steps, device.multiprocessors * 48 / blocks, 16) {}
};

}  // namespace

bool suits_tiny(const MatmulProblem& problem) {
  if (size_of(problem.x_dtype) != 2 || scales_terms(problem)) return false;
  const int64_t m = problem.m.size;
  const int64_t n = problem.n.size;
  constexpr int64_t kMostSide = 2 * kSide;
  constexpr int64_t kMostIndex = 1 << 30;
  // With under a quarter of a block in use, a thread for each result is faster.
  const bool fills_blocks = lesser(m, kSide) * lesser(n, kSide) > kSide * kSide / 4;
  const bool is_small = greater(m, n) <= kMostSide || (lesser(m, n) <= kSide && problem.k.size <= kMostSide);
  return fills_blocks && is_small && greater(m, n) < kMostIndex &&
         problem.sums.count() * problem.k.size < kMostIndex &&
         problem.batches.count() * ceil_div(m, kSide) * ceil_div(n, kSide) < kMostIndex;
}

size_t tiny_workspace(const MatmulProblem& problem, const DeviceInfo& device) {
  const TinyPlan plan(problem, device);
  return plan.split.workspace_size(plan.loops);
}

void launch_tiny(const Queue& queue, const MatmulProblem& problem, std::byte* workspace) {
  const TinyPlan plan(problem, queue.device);
  const MatmulLoops& loops = plan.loops;
  const Product product = make_product(problem, loops, plan.split, workspace);
  const QuadAccess access(problem, loops, plan.split);
  const bool simple = is_simple(problem, product, access);
  const int64_t matrices = loops.batches.count;
  const bool has_matrices_to_spare =
      problem.batches.rank == 1 && matrices >= queue.device.multiprocessors * 64;
  const int bundle = simple && has_matrices_to_spare ? kGoodBundle : 1;
  const Work work{
      .access = access,
      .column_blocks = Divisor(ceil_div(problem.n.size, kSide)),
      .row_blocks = Divisor(ceil_div(problem.m.size, kSide)),
      .batches = Divisor(loops.batches.count),
      .k_blocks = Divisor(ceil_div(problem.k.size, kSide)),
      .steps = static_cast<int>(plan.steps),
      .blocks = static_cast<int>(plan.blocks / matrices * ceil_div(matrices, bundle) * plan.split.parts),
      .matrices = static_cast<int>(matrices)};
  const auto kernel_for = [&]<class T>(T) {
    return bundle > 1 ? tiny_kernel<T, true, kGoodBundle>
           : simple   ? tiny_kernel<T, true>
                      : tiny_kernel<T, false>;
  };
  launch(queue, problem.x_dtype == DType::kF16 ? kernel_for(Float16{}) : kernel_for(BFloat16{}),
         {ceil_div(work.blocks, kWarps), kWarps * kWarpSize}, product, work);
  add_parts(queue, problem, loops, plan.split, workspace);
}

}  // namespace seqkern::cuda::matmul
