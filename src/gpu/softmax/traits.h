// What the GPU back ends ask of a softmax, forward or backward, to choose a kernel.
#pragma once

#include <cstdint>

#include "backend/softmax_problem.h"

namespace seqkern::gpu {

// What only one direction has.
struct SoftmaxExtras {
  const void* gradient = nullptr;
  DType gradient_type;  // The source's, in the forward.
  const void* mask = nullptr;
  int post_op_count = 0;
  bool inf_as_zero = false;

  explicit SoftmaxExtras(const SoftmaxProblem& problem)
      : gradient_type(problem.source_type),
        mask(problem.mask),
        post_op_count(problem.post_op_count),
        inf_as_zero(problem.inf_as_zero) {}

  explicit SoftmaxExtras(const SoftmaxBackwardProblem& problem)
      : gradient(problem.gradient), gradient_type(problem.gradient_type) {}
};

inline bool has_one_type(const SoftmaxCommon& problem, const SoftmaxExtras& extras) {
  return problem.result_type == problem.source_type && extras.gradient_type == problem.source_type;
}

// Whether the source, gradient and result start on 16 bytes.
inline bool is_aligned(const SoftmaxCommon& problem, const SoftmaxExtras& extras) {
  const auto bits = [](const void* address) { return reinterpret_cast<uintptr_t>(address); };
  return (bits(problem.source) | bits(extras.gradient) | bits(problem.result)) % 16 == 0;
}

// Whether a scale or dropout's probability is on the device.
inline bool has_device_factors(const SoftmaxCommon& problem) {
  return problem.has_scales_in_memory() || problem.dropout.p.address;
}

// Whether one 32-bit division locates an element, as it does in dense tensors. Rows past the last, which
// fill a tile, fit too.
inline bool is_simple(const SoftmaxGeometry& geometry) {
  return !geometry.has_padding() && geometry.rank == geometry.row_rank + 1 && geometry.row_rank <= 2 &&
         geometry.rows <= INT32_MAX / 2;
}

// Whether it has a simple geometry, one type of f32, f16 or bf16, and no feature but the host's scales.
inline bool is_plain(const SoftmaxCommon& problem, const SoftmaxExtras& extras) {
  return is_simple(problem.geometry) && has_one_type(problem, extras) && is_floating(problem.source_type) &&
         !problem.in_f64 && extras.post_op_count == 0 && !problem.has_dropout && !has_device_factors(problem);
}

}  // namespace seqkern::gpu
