// One thread's share of a tile: which vectors it takes, and where they lie.
#pragma once

#include "cuda/softmax/plan.h"
#include "cuda/softmax/vectors.cuh"

namespace seqkern::cuda::softmax {

// See kernels_for and SoftmaxTiling::across.
template <DType kType, bool kIsAcross>
struct Format : Vectors<std::conditional_t<kType == DType::kF64, double, float>, width_of(kType)> {
  using Real = std::conditional_t<kType == DType::kF64, double, float>;
  using Half = std::conditional_t<kType == DType::kF16, Float16, BFloat16>;
  static constexpr bool kHasHalves = size_of(kType) == 2;
  static constexpr bool kAcross = kIsAcross;
  static constexpr int kWidth = width_of(kType);
  static constexpr int kRows = kAcross ? kWidth : 1;  // Element i of a vector is of row i % kRows.
  static constexpr int kLeastBlocks = kType == DType::kF64     ? 2
                                      : kHasHalves && !kAcross ? 4
                                                               : 3;  // Per SM: caps the registers.

  // Tells the compiler what it may know of the type of a source, gradient or result.
  __device__ __forceinline__ static DType known(DType type) {
    if constexpr (kType == DType::kF32) __builtin_assume(type != DType::kF64);
    return kHasHalves ? kType : type;
  }
};

using TensorId = int64_t SoftmaxOffsets::*;

// Of `number` among the dimensions [first, end), whose strides are `pitch` bytes apart from `strides` on.
__device__ __forceinline__ int64_t offset_of(int64_t number, const SoftmaxGeometry& geometry, int first,
                                             int end, const int64_t* strides, int pitch) {
  const auto stride = [&](int d) {
    return *reinterpret_cast<const int64_t*>(reinterpret_cast<const char*>(strides) + d * pitch);
  };
  int64_t offset = 0;
#pragma unroll 1
  for (int d = end - 1; d > first; --d) {
    const uint64_t size = geometry.dimensions[d].size;
    const uint64_t rest = number / size;
    offset += static_cast<int64_t>(number - rest * size) * stride(d);
    number = rest;
  }
  return offset + number * stride(first);
}

// As the geometry's own, whose unrolled divisions would be most of a kernel.
__device__ __forceinline__ bool is_padding(const SoftmaxGeometry& geometry, int64_t row) {
  bool is_past = false;
#pragma unroll 1
  for (int limit = 0; limit < geometry.limit_count; ++limit) {
    int64_t coordinate = 0;
    uint64_t rest = row;
#pragma unroll 1
    for (int d = geometry.row_rank - 1; d >= 0; --d) {
      const SoftmaxDimension& dimension = geometry.dimensions[d];
      if (dimension.limit == limit) coordinate += rest % dimension.size * dimension.logical_step;
      rest /= dimension.size;
    }
    is_past |= coordinate >= geometry.limits[limit];
  }
  return is_past;
}

struct Steps {
  int begin;
  int end;

  template <int kUnroll = 2, class Visit>
  __device__ __forceinline__ void for_each(Visit visit) const {
#pragma unroll kUnroll
    for (int step = begin; step < end; ++step) visit(step);
  }
};

template <class F>
class Share {
 public:
  int row_lane;
  int axis_lane;
  int part;
  int tile;
  int steps;  // Its vectors.

  __device__ __forceinline__ Share(const SoftmaxCommon& problem, const Plan& plan)
      : geometry_(problem.geometry), plan_(plan), tiling_(plan.tiling) {
    const int thread = threadIdx.x;
    if (F::kAcross || tiling_.rows_first) {
      row_lane = thread & ((1 << tiling_.row_lane_bits) - 1);
      axis_lane = thread >> tiling_.row_lane_bits;
    } else {
      axis_lane = thread & ((1 << tiling_.axis_lane_bits) - 1);
      row_lane = thread >> tiling_.axis_lane_bits;
    }
    // A second pass starts with what the first has left in L2.
    const int block = plan.phase == Phase::kFinish ? gridDim.x - 1 - blockIdx.x : blockIdx.x;
    tile = block / plan.parts;
    part = block - tile * plan.parts.value();

    first_ = axis_lane << tiling_.span_bits;
    if (!F::kAcross && tiling_.most_early) {
      const int64_t address =
          reinterpret_cast<int64_t>(problem.result) >> size_bits(F::known(problem.result_type));
      first_ -= ((address & (F::kWidth - 1)) + row_offset(&SoftmaxOffsets::result)) & tiling_.most_early;
    }
    stored_end_ = row() < geometry_.rows ? end_of(geometry_.padded_length) : 0;
    live_end_ = stored_end_;
    if (!F::kAcross && !plan.is_simple) {
      live_end_ = is_padding(geometry_, row()) ? 0 : min(stored_end_, end_of(geometry_.length));
    }
    steps = steps_before(stored_end_);
  }

  // These give the first element of a vector, which may lie before its row. `start` is the offset at step 0.
  __device__ __forceinline__ int64_t start(TensorId tensor) const { return locate(tensor, 0); }
  __device__ __forceinline__ int64_t offset(TensorId tensor, int64_t start, int step) const {
    return has_advance() ? start + step * advance(tensor) : locate(tensor, step);
  }
  __device__ __forceinline__ int64_t start(const SoftmaxPostOp& op) const {
    return row_offset(op.row_strides, sizeof(int64_t), op.row_strides[1]) + position(0) * op.axis_stride;
  }
  __device__ __forceinline__ int64_t advance(const SoftmaxPostOp& op) const {
    return op.axis_stride << tiling_.step_bits();
  }

  // From one of its vectors to the next, if that is the same for all.
  __device__ __forceinline__ int64_t advance(TensorId tensor) const {
    return geometry_.dimensions[geometry_.row_rank].stride.*tensor * static_cast<unsigned>(tiling_.advance);
  }

  // From one element of a vector to the next.
  __device__ __forceinline__ const SoftmaxOffsets& stride() const {
    return (F::kAcross ? geometry_.inner() : geometry_.along()).stride;
  }

  // Whether a tensor with this stride has its vectors in one piece each, at even distances.
  __device__ __forceinline__ bool is_contiguous(int64_t stride) const {
    return F::kAcross || (stride == 1 && has_advance() && has_full_span());
  }

  // A bit for each element of a vector that exists, and for each that is not padding either.
  __device__ __forceinline__ unsigned stored(int step) const { return elements_before(stored_end_, step); }
  __device__ __forceinline__ unsigned live(int step) const { return elements_before(live_end_, step); }

  // The steps whose vectors hold only live elements, or none unless `wanted`.
  __device__ __forceinline__ Steps whole_steps(bool wanted = true) const {
    if (!wanted || !(F::kAcross || has_full_span())) return {0, 0};
    return {early() > 0, F::kAcross ? steps : steps_before(live_end_ - (F::kWidth - 1))};
  }

  template <class Visit>
  __device__ __forceinline__ void for_each_but(Steps done, Visit visit) const {
#pragma unroll 1
    for (int step = done.begin ? 0 : done.end; step < steps; step = max(step + 1, done.end)) visit(step);
  }

  // Calls visit(step, live), from code of its own where `live` is known to be full.
  template <class Visit>
  __device__ __forceinline__ void for_each_live(Visit visit) const {
    const Steps whole = whole_steps();
    whole.for_each([&](int step) { visit(step, F::kAll); });
    if constexpr (!F::kAcross) for_each_but(whole, [&](int step) { visit(step, live(step)); });
  }

 private:
  __device__ __forceinline__ int64_t row() const {
    return ((int64_t{tile} << tiling_.row_lane_bits) + row_lane) * F::kRows;
  }

  __device__ __forceinline__ int64_t part_start() const { return int64_t{part} * plan_.part_length; }

  __device__ __forceinline__ int64_t position(int step) const {
    return part_start() + (first_ + (step << tiling_.step_bits()));
  }

  // The elements of its first vector that come before the row.
  __device__ __forceinline__ int early() const {
    return !F::kAcross && part == 0 ? min(max(-first_, 0), F::kWidth) : 0;
  }

  __device__ __forceinline__ int end_of(int64_t length) const {
    const auto in_part = static_cast<int>(lesser(length - part_start(), INT32_MAX / 2));
    return min(max(in_part - first_, 0), plan_.part_length);
  }

  __device__ __forceinline__ int64_t row_offset(const int64_t* strides, int pitch, int64_t second) const {
    if (!plan_.is_simple) return offset_of(row(), geometry_, 0, geometry_.row_rank, strides, pitch);
    // With one dimension the divisor is 1, and the remainder 0.
    const auto number = static_cast<int>(row());
    return static_cast<unsigned>(number / plan_.inner_size) * strides[0] +
           static_cast<unsigned>(number % plan_.inner_size) * second;
  }

  __device__ __forceinline__ int64_t row_offset(TensorId tensor) const {
    return row_offset(&(geometry_.dimensions[0].stride.*tensor), sizeof(SoftmaxDimension),
                      geometry_.dimensions[1].stride.*tensor);
  }

  __device__ __forceinline__ int64_t locate(TensorId tensor, int step) const {
    return row_offset(tensor) +
           (F::kAcross || plan_.is_simple
                ? position(step) * geometry_.along().stride.*tensor
                : offset_of(position(step), geometry_, geometry_.row_rank, geometry_.rank,
                            &(geometry_.dimensions[0].stride.*tensor), sizeof(SoftmaxDimension)));
  }

  __device__ __forceinline__ bool has_full_span() const {
    return F::kHasHalves || 1 << tiling_.span_bits == F::kWidth;
  }
  __device__ __forceinline__ bool has_advance() const {
    return F::kHasHalves || F::kAcross || tiling_.advance;
  }

  __device__ __forceinline__ int steps_before(int end) const {
    return ((end - 1) >> tiling_.step_bits()) + 1;
  }

  __device__ __forceinline__ unsigned elements_before(int end, int step) const {
    if constexpr (F::kAcross) return F::kAll;
    const int count = min(max(end - (step << tiling_.step_bits()), 0), 1 << tiling_.span_bits);
    return ((1U << count) - 1) & ~0U << (step == 0 ? early() : 0);
  }

  const SoftmaxGeometry& geometry_;
  const Plan& plan_;
  const gpu::SoftmaxTiling& tiling_;
  int first_;       // The position of its first vector, from the start of its part.
  int stored_end_;  // These two count positions from there.
  int live_end_;
};

template <class Real>
__device__ __forceinline__ Factors<Real> factors_of(const SoftmaxCommon& problem, const Plan& plan,
                                                    bool has_post_ops) {
  if (plan.factors_on_device) return Factors<Real>::fetch(problem, has_post_ops);
  const Factors<double>& known = plan.factors;
  return {Real(known.logit), Real(known.before_post_ops), Real(known.after_post_ops), known.drops};
}

}  // namespace seqkern::cuda::softmax
