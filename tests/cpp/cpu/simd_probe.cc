#include "cpu/simd_probe.h"

#include "core/views.h"
#include "cpu/simd/convert.h"
#include "cpu/simd/math.h"

namespace seqkern::cpu::SEQKERN_ISA {
namespace {

constexpr int64_t kCount = SimdProbe::kCount;

template <class T>
void exp2_all(T* numbers) {
  for (int64_t at = 0; at < kCount; at += kLanes<T>) store(numbers + at, exp2(load(numbers + at)));
}

template <class T>
void tanh_all(T* numbers) {
  for (int64_t at = 0; at < kCount; at += kLanes<T>)
    store(numbers + at, tanh_base2(load(numbers + at) * (2 * kLog2E<T>)));
}

void mostly_small_tanh_all(float* numbers) {
  for (int64_t at = 0; at < kCount; at += 2 * kLanes<float>) {
    F32 two[2];
    unroll<2>([&](int k) { two[k] = load(numbers + at + k * kLanes<float>) * (2 * kLog2E<float>); });
    mostly_small_tanh_base2(two);
    unroll<2>([&](int k) { store(numbers + at + k * kLanes<float>, two[k]); });
  }
}

void widen(DType dtype, const void* source, float* target) {
  read_row(ConstHeadsView{.dtype = dtype, .channel_stride = 1}, source, kCount, target, kCount);
}

void narrow(DType dtype, const float* source, void* target) {
  write_row<float>(HeadsView{.dtype = dtype, .channel_stride = 1}, target, kCount,
                   [&](int64_t at) { return load(source + at); });
}

}  // namespace

const SimdProbe kProbe{
    exp2_all<float>, exp2_all<double>, tanh_all<float>, tanh_all<double>, mostly_small_tanh_all, widen,
    narrow};

}  // namespace seqkern::cpu::SEQKERN_ISA
