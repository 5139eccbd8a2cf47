// A thread writes 16 bytes of a line, or of four lines where it transposes bytes. A warp is 8 x 4 threads, so
// that it uses whole sectors of memory whichever way the source runs.
#include "cuda/matmul/families.h"
#include "cuda/matmul/packing.h"
#include "cuda/matmul/product.cuh"

namespace seqkern::cuda::matmul {
namespace {

constexpr int kThreads = 256;
constexpr int kVectorsAtOnce = 4;
constexpr int kLinesAtOnce = kThreads / kVectorsAtOnce;
constexpr int kWordLines = 4;

struct Copy {
  const void* from;
  void* to;
  const float* scales;  // Null, or those by k, which come only with f32 and bf16.
  MatmulLoops loops;    // Of the source as x and the copy as out. The batches are all its distinct matrices.
  LoopSize term_blocks;
  LoopSize line_blocks;
};

// A thread's first line and term.
struct Start {
  LoopOffsets at;
  int64_t line;
  int64_t term;

  __device__ __forceinline__ Start(const Copy& copy, int lines, int terms) {
    const MatmulLoops& loops = copy.loops;
    int64_t index = blockIdx.x;
    term = (take_place(index, copy.term_blocks) * kVectorsAtOnce + threadIdx.x % kVectorsAtOnce) * terms;
    line = (take_place(index, copy.line_blocks) * kLinesAtOnce + threadIdx.x / kVectorsAtOnce) * lines;
    at = offsets_in(loops, loops.batches, index) + loops.rows.inner.stride * line +
         loops.depth.inner.stride * term;
  }
};

template <class Bits>
__global__ void __launch_bounds__(kThreads) pack_kernel(const __grid_constant__ Copy copy) {
  constexpr int kTerms = kVectorBytes / sizeof(Bits);
  const LoopNest& depth = copy.loops.depth;
  const Start start(copy, 1, kTerms);
  if (start.line >= copy.loops.rows.count || start.term >= depth.count) return;
  const int terms = lesser(depth.count - start.term, kTerms);
  const Bits* from = static_cast<const Bits*>(copy.from) + start.at.x;
  alignas(kVectorBytes) Bits values[kTerms];
#pragma unroll
  for (int term = 0; term < kTerms; ++term)
    values[term] = term < terms ? __ldg(from + term * depth.inner.stride.x) : 0;
  if (sizeof(Bits) > 1 && copy.scales) {
    const DType dtype = sizeof(Bits) == 4 ? DType::kF32 : DType::kBF16;
#pragma unroll
    for (int term = 0; term < kTerms; ++term) {
      const float scale = term < terms ? copy.scales[start.at.scale + term * depth.inner.stride.scale] : 0;
      store_element(values, dtype, term, load_element(values, dtype, term) * scale);
    }
  }
  *reinterpret_cast<uint4*>(static_cast<Bits*>(copy.to) + start.at.out) =
      *reinterpret_cast<const uint4*>(values);
}

// Byte `index` of each of four words.
__device__ __forceinline__ uint32_t bytes_at(const uint32_t* words, int index) {
  const int selector = 0x40 + 0x11 * index;
  return __byte_perm(__byte_perm(words[0], words[1], selector), __byte_perm(words[2], words[3], selector),
                     0x5410);
}

__global__ void __launch_bounds__(kThreads) transpose_bytes_kernel(const __grid_constant__ Copy copy) {
  const MatmulLoops& loops = copy.loops;
  const Start start(copy, kWordLines, kVectorBytes);
  if (start.line >= loops.rows.count || start.term >= loops.depth.count) return;
  const int terms = lesser(loops.depth.count - start.term, kVectorBytes);
  const auto* from = static_cast<const uint8_t*>(copy.from) + start.at.x;
  uint32_t words[kVectorBytes];
#pragma unroll
  for (int term = 0; term < kVectorBytes; ++term) {
    words[term] = term < terms
                      ? __ldcs(reinterpret_cast<const uint32_t*>(from + term * loops.depth.inner.stride.x))
                      : 0;
  }
#pragma unroll
  for (int line = 0; line < kWordLines; ++line) {
    auto* to = static_cast<uint8_t*>(copy.to) + start.at.out + line * loops.rows.inner.stride.out;
    *reinterpret_cast<uint4*>(to) = {bytes_at(words, line), bytes_at(words + 4, line),
                                     bytes_at(words + 8, line), bytes_at(words + 12, line)};
  }
}

MatmulLoops loops_of_copy(const MatmulProblem& problem, const MatmulProblem& packed) {
  const auto joined = [](const MatmulAxis& from, const MatmulAxis& to) {
    return MatmulAxis{from.size, {from.stride.x, 0, to.stride.x}};
  };
  MatmulProblem copy = problem;
  copy.m = joined(problem.m, packed.m);
  copy.k = joined(problem.k, packed.k);
  copy.n = {};
  copy.batches = copy.sums = {};
  for (const auto axes : {&MatmulProblem::batches, &MatmulProblem::sums}) {
    for (int index = 0; index < (problem.*axes).rank; ++index) {
      const MatmulAxis axis = joined((problem.*axes).axes[index], (packed.*axes).axes[index]);
      if (axis.stride.x != 0) copy.batches.axes[copy.batches.rank++] = axis;
    }
  }
  return MatmulLoops(copy, SharedAxes::kBatched);
}

}  // namespace

void pack_x(const Queue& queue, const MatmulProblem& problem, const MatmulProblem& packed) {
  const MatmulLoops loops = loops_of_copy(problem, packed);
  const int64_t size = size_of(problem.x_dtype);
  const bool by_words = size == 1 && is_aligned(problem.x, kWordLines) && problem.m.size % kWordLines == 0 &&
                        loops.has_vectors(&LoopOffsets::x, loops.rows, kWordLines);
  const Copy copy{problem.x,
                  const_cast<void*>(packed.x),
                  scales_terms(problem) ? static_cast<const float*>(problem.scales.data) : nullptr,
                  loops,
                  LoopSize(ceil_div(problem.k.size * size, kVectorsAtOnce * kVectorBytes)),
                  LoopSize(ceil_div(problem.m.size, kLinesAtOnce * (by_words ? kWordLines : 1)))};
  const auto by_elements = size == 1   ? pack_kernel<uint8_t>
                           : size == 2 ? pack_kernel<uint16_t>
                                       : pack_kernel<uint32_t>;
  launch(queue, by_words ? transpose_bytes_kernel : by_elements,
         {loops.batches.count * copy.line_blocks.value * copy.term_blocks.value, kThreads}, copy);
}

}  // namespace seqkern::cuda::matmul
