// The vector layer behind plain functions, so that the tests need not be compiled for an instruction set.
#pragma once

#include <cstdint>

#include "seqkern/tensor.h"

namespace seqkern::cpu {

// Each works on kCount elements.
struct SimdProbe {
  static constexpr int64_t kCount = 1 << 16;

  void (*exp2_f32)(float* numbers);
  void (*exp2_f64)(double* numbers);
  void (*tanh_f32)(float* numbers);
  void (*tanh_f64)(double* numbers);
  void (*mostly_small_tanh)(float* numbers);
  void (*widen)(DType dtype, const void* source, float* target);
  void (*narrow)(DType dtype, const float* source, void* target);
};

// clang-format off
namespace generic { extern const SimdProbe kProbe; }
namespace avx2 { extern const SimdProbe kProbe; }
namespace avx512 { extern const SimdProbe kProbe; }
namespace neon { extern const SimdProbe kProbe; }
// clang-format on

}  // namespace seqkern::cpu
