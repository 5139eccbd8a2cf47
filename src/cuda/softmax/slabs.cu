// A block copies a stretch of the tensor to shared memory and back in aligned vectors, and works on single
// elements in between. So it does not matter where rows start, or how few are side by side.
#include <numeric>

#include "cuda/divisor.h"
#include "cuda/ptx/mma.cuh"
#include "cuda/softmax/plain.cuh"
#include "gpu/softmax/tiling.h"

namespace seqkern::cuda::softmax {
namespace {

constexpr int kMostPerLane = 32;
constexpr int kGoodTileBytes = 8 << 10;
constexpr int kMostTileBytes = 24 << 10;  // Several blocks, with two each, fit on a multiprocessor.

struct Tiles {
  int rows;
  Divisor inner;  // The rows of a slab.
};

// Keeps the compiler from asking for the address of shared memory again at each conditional access.
template <class T>
__device__ __forceinline__ T* opaque(T* shared) {
  auto address = static_cast<uint32_t>(__cvta_generic_to_shared(shared));
  asm("" : "+r"(address));
  return static_cast<T*>(__cvta_shared_to_generic(address));
}

// A thread's elements of a row.
template <class T>
struct Elements {
  T* first;
  int stride;
  int count;

  __device__ __forceinline__ T& operator[](int index) const { return first[index * stride]; }
};

template <class T>
class Tile {
 public:
  static constexpr int kWidth = 16 / sizeof(T);

  __device__ __forceinline__ Tile(const PlainArguments& arguments, const Tiles& tiles)
      : arguments_(arguments),
        tiles_(tiles),
        rows_(min(tiles.rows, arguments.rows - static_cast<int>(blockIdx.x) * tiles.rows)),
        size_(rows_ * arguments.length) {}

  // There is a place for each input.
  __device__ __forceinline__ int place(int input) const { return input * tiles_.rows * arguments_.length; }

  __device__ __forceinline__ void begin_load(int input, const char* tensor) const {
    copy(memory() + place(input), reinterpret_cast<const T*>(tensor) + start(),
         [](T* to, const T* from) { ptx::copy_async<16>(to, from, true); });
  }

  // Waits for the loads, calls visit(the first input's elements) for each row, and stores them as the result.
  template <class Visit>
  __device__ __forceinline__ void transform(Visit visit) const {
    ptx::commit_copies();
    ptx::wait_for_copies();
    __syncthreads();
    const int bits = arguments_.lane_bits;
    const int lane = threadIdx.x & ((1 << bits) - 1);
    const int count = ((arguments_.length - 1 - lane) >> bits) + 1;
    const int inner = tiles_.inner.value();
#pragma unroll 1
    for (int first = 0; first < rows_; first += arguments_.rows_at_once()) {
      const int row = first + (threadIdx.x >> bits);
      const int slab = row / tiles_.inner;
      const int offset = row + (slab * (arguments_.length - 1) + lane) * inner;
      visit(Elements<T>{opaque(memory() + offset), inner << bits, row < rows_ ? count : 0});
    }
    __syncthreads();
    copy(reinterpret_cast<T*>(arguments_.result) + start(), memory(),
         [](T* to, const T* from) { *reinterpret_cast<uint4*>(to) = *reinterpret_cast<const uint4*>(from); });
  }

 private:
  __device__ __forceinline__ static T* memory() { return reinterpret_cast<T*>(shared_memory()); }
  __device__ __forceinline__ int64_t start() const { return int64_t{blockIdx.x} * place(1); }

  // Only the last tile can end inside a vector.
  template <class CopyVector>
  __device__ __forceinline__ void copy(T* to, const T* from, CopyVector copy_vector) const {
    const int whole = size_ & -kWidth;
#pragma unroll 2
    for (int i = threadIdx.x * kWidth; i < whole; i += kPlainThreads * kWidth) copy_vector(to + i, from + i);
    if (const int i = whole + threadIdx.x; i < size_) to[i] = from[i];
  }

  const PlainArguments& arguments_;
  const Tiles& tiles_;
  int rows_;
  int size_;
};

template <class T>
__global__ void __launch_bounds__(kPlainThreads) forward(const PlainArguments arguments, const Tiles tiles) {
  const Tile<T> tile(arguments, tiles);
  tile.begin_load(0, arguments.source);
  const int most = ((arguments.length - 1) >> arguments.lane_bits) + 1;
  const float sign = LogitScale<float>(arguments.logit_scale).sign;
  const auto each_index = [&](auto visit) {
#pragma unroll
    for (int i = 0; i < kMostPerLane; ++i) {
      if (i % 4 == 0 && i >= most) break;
      visit(i);
    }
  };
  tile.transform([&](const Elements<T>& row) {
    float x[kMostPerLane];
    each_index([&](int i) { x[i] = i < row.count ? widen<float>(row[i]) * sign : -INFINITY; });
    normalise<1>(arguments, [&](auto visit) { each_index([&](int i) { visit(0, x[i]); }); });
    each_index([&](int i) {
      if (i < row.count) row[i] = narrow<T>(x[i]);
    });
  });
}

template <class T>
__global__ void __launch_bounds__(kPlainThreads) backward(const PlainArguments arguments, const Tiles tiles) {
  const Tile<T> tile(arguments, tiles);
  tile.begin_load(0, arguments.source);
  tile.begin_load(1, arguments.gradient);
  const float gain = arguments.logit_scale * arguments.gain;
  tile.transform([&](const Elements<T>& y) {
    const Elements<T> dy{y.first + tile.place(1), y.stride, y.count};
    float sum[] = {0};
#pragma unroll 4
    for (int i = 0; i < y.count; ++i)
      sum[0] += widen<float>(dy[i]) * (arguments.log ? 1 : widen<float>(y[i]));
    sum_over_row(sum, arguments.lane_bits);
#pragma unroll 4
    for (int i = 0; i < y.count; ++i) {
      using One = Vector<float, 1>;
      const auto sum_of = [&](int) { return sum[0]; };
      y[i] = narrow<T>(
          gradient_of(One{widen<float>(y[i])}, One{widen<float>(dy[i])}, sum_of, gain, arguments.log)[0]);
    }
  });
}

int64_t inner_size(const SoftmaxGeometry& geometry) {
  return geometry.shape == SoftmaxShape::kColumns ? geometry.inner().size : 1;
}

// The fewest rows of whole slabs that are also whole vectors.
int64_t least_rows(const SoftmaxCommon& problem) {
  const int64_t inner = inner_size(problem.geometry);
  return inner * 16 / std::gcd(inner * problem.geometry.length * size_of(problem.source_type), 16);
}

template <class Problem>
void launch_slabs(const Queue& queue, const Problem& problem, std::byte* /*workspace*/) {
  constexpr bool kForward = std::is_same_v<Problem, SoftmaxProblem>;
  const PlainArguments arguments(problem, gpu::SoftmaxExtras(problem), kMostPerLane);
  const int64_t row_bytes = arguments.length * size_of(problem.source_type);
  const int64_t good_rows = round_up(ceil_div(kGoodTileBytes, row_bytes), arguments.rows_at_once());
  const int64_t least = least_rows(problem);
  const Tiles tiles{static_cast<int>(greater(round_down(good_rows, least), least)),
                    Divisor(inner_size(problem.geometry))};
  const auto kernel =
      for_plain_type(problem.source_type, []<class T>(T) { return kForward ? forward<T> : backward<T>; });
  const size_t shared_memory = tiles.rows * row_bytes * (kForward ? 1 : 2);
  launch(queue, kernel, {ceil_div(arguments.rows, tiles.rows), kPlainThreads, shared_memory}, arguments,
         tiles);
}

}  // namespace

template <class Problem>
Candidate<Problem> slabs(const Problem& problem) {
  const SoftmaxGeometry& geometry = problem.geometry;
  const int bytes = size_of(problem.source_type);
  const auto has_stride = [](const SoftmaxDimension& dimension, int64_t stride) {
    const SoftmaxOffsets& found = dimension.stride;
    return dimension.size == 1 || (found.source == stride && found.result == stride &&
                                   (std::is_same_v<Problem, SoftmaxProblem> || found.gradient == stride));
  };
  const int64_t inner = inner_size(geometry);
  const int outer_rank = geometry.row_rank - (geometry.shape == SoftmaxShape::kColumns);
  const bool is_dense =
      has_stride(geometry.along(), inner) &&
      (outer_rank == 0 || (outer_rank == 1 && has_stride(geometry.dimensions[0], inner * geometry.length)));
  const bool fits = geometry.length <= kWarpSize * kMostPerLane &&
                    least_rows(problem) * geometry.length * bytes <= kMostTileBytes;
  const bool has_vectors =
      gpu::has_whole_rows(geometry, 16 / bytes) || gpu::has_whole_columns(geometry, 16 / bytes);
  if (!is_dense || !fits || has_vectors) return {};
  return offer<Problem, launch_slabs<Problem>>("slabs");
}

template Candidate<SoftmaxProblem> slabs(const SoftmaxProblem&);
template Candidate<SoftmaxBackwardProblem> slabs(const SoftmaxBackwardProblem&);

}  // namespace seqkern::cuda::softmax
