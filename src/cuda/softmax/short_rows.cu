// A lane has one vector in each of a few rows.
#include "cuda/softmax/plain.cuh"
#include "gpu/softmax/tiling.h"

namespace seqkern::cuda::softmax {
namespace {

constexpr int kRows = 4;  // With 64 bytes under way for each thread, the memory stays busy.

// Between rows, in bytes.
struct Strides {
  int64_t source;
  int64_t gradient;
  int64_t result;
};

// Lanes past the last row or vector load that one again: loads that need no condition all start at once.
template <class T>
class Lane {
 public:
  static constexpr int kWidth = 16 / sizeof(T);
  static constexpr DType kType = kPlainType<T>;
  using Values = Vector<float, kWidth>;

  __device__ __forceinline__ explicit Lane(const PlainArguments& arguments) : arguments_(arguments) {
    const int lane = threadIdx.x & ((1 << arguments.lane_bits) - 1);
    const int last = arguments.length / kWidth - 1;
    is_live = lane <= last;
    offset_ = min(lane, last) * 16;
    first_row_ = blockIdx.x * kRows * arguments.rows_at_once() + (threadIdx.x >> arguments.lane_bits);
  }

  __device__ __forceinline__ void load(Values (&values)[kRows], const char* data, int64_t stride) const {
    for (int k = 0; k < kRows; ++k) {
      values[k] =
          Vectors<float, kWidth>::load(data + offset_ + min(row(k), arguments_.rows - 1U) * stride, kType);
    }
  }

  __device__ __forceinline__ void store(const Values (&values)[kRows], int64_t stride) const {
    for (int k = 0; k < kRows && is_live && row(k) < arguments_.rows; ++k) {
      Vectors<float, kWidth>::store(arguments_.result + offset_ + row(k) * stride, kType, values[k]);
    }
  }

  bool is_live;

 private:
  __device__ __forceinline__ unsigned row(int k) const { return first_row_ + k * arguments_.rows_at_once(); }

  const PlainArguments& arguments_;
  unsigned offset_;
  unsigned first_row_;
};

template <class L>
__global__ void __launch_bounds__(kPlainThreads)
    forward(const PlainArguments arguments, const Strides strides) {
  const L lane(arguments);
  typename L::Values x[kRows];
  lane.load(x, arguments.source, strides.source);
  const auto each = [&](auto visit) {
    for (int k = 0; k < kRows; ++k) {
      for (float& value : x[k].element) visit(k, value);
    }
  };
  const float sign = LogitScale<float>(arguments.logit_scale).sign;
  const float hidden = lane.is_live ? 0 : -INFINITY;
  each([&](int, float& value) { value = fmaf(value, sign, hidden); });
  normalise<kRows>(arguments, each);
  lane.store(x, strides.result);
}

template <class L>
__global__ void __launch_bounds__(kPlainThreads)
    backward(const PlainArguments arguments, const Strides strides) {
  const L lane(arguments);
  typename L::Values y[kRows];
  typename L::Values dy[kRows];
  lane.load(y, arguments.source, strides.source);
  lane.load(dy, arguments.gradient, strides.gradient);
  float sums[kRows] = {};
  for (int k = 0; k < kRows; ++k) {
    for (int i = 0; i < L::kWidth; ++i) sums[k] += arguments.log ? dy[k][i] : dy[k][i] * y[k][i];
    sums[k] = lane.is_live ? sums[k] : 0;
  }
  sum_over_row(sums, arguments.lane_bits);
  const float gain = arguments.logit_scale * arguments.gain;
  for (int k = 0; k < kRows; ++k) {
    dy[k] = gradient_of(
        y[k], dy[k], [&](int) { return sums[k]; }, gain, arguments.log);
  }
  lane.store(dy, strides.result);
}

template <class Problem>
void launch_short_rows(const Queue& queue, const Problem& problem, std::byte* /*workspace*/) {
  const int bytes = size_of(problem.source_type);
  const PlainArguments arguments(problem, gpu::SoftmaxExtras(problem), 16 / bytes);
  const SoftmaxOffsets& stride = problem.geometry.inner().stride;
  const auto kernel = for_plain_type(problem.source_type, []<class T>(T) {
    return std::is_same_v<Problem, SoftmaxProblem> ? forward<Lane<T>> : backward<Lane<T>>;
  });
  launch(queue, kernel, {ceil_div(arguments.rows, kRows * arguments.rows_at_once()), kPlainThreads},
         arguments, Strides{stride.source * bytes, stride.gradient * bytes, stride.result * bytes});
}

}  // namespace

template <class Problem>
Candidate<Problem> short_rows(const Problem& problem) {
  const SoftmaxGeometry& geometry = problem.geometry;
  const int width = 16 / size_of(problem.source_type);
  if (!gpu::has_whole_rows(geometry, width) || geometry.row_rank > 1 || geometry.length > kWarpSize * width)
    return {};
  return offer<Problem, launch_short_rows<Problem>>("short_rows");
}

template Candidate<SoftmaxProblem> short_rows(const SoftmaxProblem&);
template Candidate<SoftmaxBackwardProblem> short_rows(const SoftmaxBackwardProblem&);

}  // namespace seqkern::cuda::softmax
