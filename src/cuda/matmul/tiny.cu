// A warp computes 16 x 16 results on the tensor cores, from registers that it loads straight from global
// memory.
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

struct Work {
  QuadAccess access;
  Divisor column_blocks;
  Divisor row_blocks;
  Divisor batches;
  Divisor k_blocks;
  int steps;
  int blocks;
};

// A warp does so little that finding its elements takes most of its time. So there is a kernel for the simple
// case: vectors throughout, 32-bit offsets within a matrix, one run of k, and results of the operands' type
// under one scale.
template <bool kSimple>
using Offset = std::conditional_t<kSimple, int, int64_t>;

// Four matrices of 8 x 8, by the half of the lines and the half of the neighbours.
struct Block {
  uint32_t halves[2][2];
};

__device__ __forceinline__ int lane_line(int half) {
  const int place = threadIdx.x % kWarpSize / 4;
  return place / 2 * 4 + half * 2 + place % 2;
}

__device__ __forceinline__ int lane_element() { return threadIdx.x % 4 * kQuad; }

// What lies past `others` rows or columns, or past `terms`, is zero.
template <bool kSimple, class T>
__device__ __forceinline__ Block load_block(const T* origin, const QuadReading& reading, int others,
                                            int terms) {
  const int lines = reading.along_depth ? others : terms;
  const int elements = (reading.along_depth ? terms : others) - lane_element();
  const Offset<kSimple> element_stride = kSimple ? 1 : reading.element_stride;
  const Offset<kSimple> line_stride = reading.quad_stride;
  Block block;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const T* first = origin + (lane_line(half) * line_stride + lane_element() * element_stride);
    const auto quad = Quad<T>::template load<kSimple>(first, reading, lane_line(half) < lines ? elements : 0);
    block.halves[half][0] = quad.words[0];
    block.halves[half][1] = quad.words[1];
  }
  return block;
}

__device__ __forceinline__ Block transposed(const Block& block) {
  Block other;
#pragma unroll
  for (int index = 0; index < 4; ++index) {
    asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;"
                 : "=r"(other.halves[index % 2][index / 2])
                 : "r"(block.halves[index / 2][index % 2]));
  }
  return other;
}

template <class T, bool kSimple>
__global__ void __launch_bounds__(kWarps* kWarpSize, kSimple ? 16 : 12)
    tiny_kernel(const __grid_constant__ Product product, const __grid_constant__ Work work) {
  const MatmulLoops& loops = product.loops;
  const QuadAccess& access = work.access;
  const auto times = [](int index, int64_t stride) { return index * static_cast<Offset<kSimple>>(stride); };
  const int block = __shfl_sync(kAllLanes, blockIdx.x * kWarps + threadIdx.x / kWarpSize, 0);
  if (block >= work.blocks) return;
  const int column = block % work.column_blocks * kSide;
  const int row = block / work.column_blocks % work.row_blocks * kSide;
  const int matrix = block / work.column_blocks / work.row_blocks;
  const int part = kSimple ? 0 : matrix / work.batches;
  const int rows = static_cast<int>(loops.rows.count) - row;
  const int columns = static_cast<int>(loops.columns.count) - column;
  const LoopOffsets origin = offsets_in(loops, loops.batches, matrix - part * work.batches.value());
  const auto* x = static_cast<const T*>(product.x) + origin.x + times(row, loops.rows.inner.stride.x);
  const auto* y = static_cast<const T*>(product.y) + origin.y + times(column, loops.columns.inner.stride.y);

  float sums[2][4] = {};  // By the half of the columns.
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
    Block a = load_block<kSimple>(x + at.x, access.x, rows, terms);
    Block b = load_block<kSimple>(y + at.y, access.y, columns, terms);
    if (!access.x.along_depth) a = transposed(a);
    if (!access.y.along_depth) b = transposed(b);
    const uint32_t left[4] = {a.halves[0][0], a.halves[1][0], a.halves[0][1], a.halves[1][1]};
    ptx::mma<T>(sums[0], left, b.halves[0][0], b.halves[0][1]);
    ptx::mma<T>(sums[1], left, b.halves[1][0], b.halves[1][1]);
  }

#pragma unroll
  for (int half = 0; half < 2; ++half) {
    if (lane_line(half) >= rows || lane_element() >= columns) continue;
    const float line[kQuad] = {sums[0][2 * half], sums[0][2 * half + 1], sums[1][2 * half],
                               sums[1][2 * half + 1]};
    if constexpr (kSimple) {
      const float scale = product.out.scale;
      T* out = static_cast<T*>(product.out.data) + origin.out;
      __stwb(reinterpret_cast<uint2*>(
                 out + (times(row + lane_line(half), loops.rows.inner.stride.out) + column + lane_element())),
             narrowed<T>({line[0] * scale, line[1] * scale, line[2] * scale, line[3] * scale}));
    } else {
      LoopOffsets at = origin + loops.rows.inner.stride * (row + lane_line(half)) +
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
  const Work work{.access = {problem, loops, plan.split},
                  .column_blocks = Divisor(ceil_div(problem.n.size, kSide)),
                  .row_blocks = Divisor(ceil_div(problem.m.size, kSide)),
                  .batches = Divisor(loops.batches.count),
                  .k_blocks = Divisor(ceil_div(problem.k.size, kSide)),
                  .steps = static_cast<int>(plan.steps),
                  .blocks = static_cast<int>(plan.blocks * plan.split.parts)};
  const auto kernel_for = [&]<class T>(T) {
    return is_simple(problem, product, work.access) ? tiny_kernel<T, true> : tiny_kernel<T, false>;
  };
  launch(queue, problem.x_dtype == DType::kF16 ? kernel_for(Float16{}) : kernel_for(BFloat16{}),
         {ceil_div(work.blocks, kWarps), kWarps * kWarpSize}, product, work);
  add_parts(queue, problem, loops, plan.split, workspace);
}

}  // namespace seqkern::cuda::matmul
