#pragma once

#include "core/philox.h"
#include "cuda/softmax/share.cuh"

namespace seqkern::cuda::softmax {

// From C++ the compiler multiplies by a 64-bit constant, and spends an addition on its high half.
struct WideMultiply {
  SEQKERN_INLINE WideProduct<uint32_t> operator()(uint32_t a, uint32_t b) const {
    WideProduct<uint32_t> product{};
#ifdef __CUDA_ARCH__
    asm("{.reg .b64 wide; mul.wide.u32 wide, %2, %3; mov.b64 {%0, %1}, wide;}"
        : "=r"(product.low), "=r"(product.high)
        : "r"(a), "r"(b));
#endif
    return product;
  }
};

// Dropout's choices for a thread's vectors.
template <class F>
class Dropper {
 public:
  // It may be asked only if it `drops` any.
  __device__ __forceinline__ Dropper(const Dropout& dropout, const Share<F>& share, bool drops)
      : share_(share), rule_(Dropout{}) {
    if (!drops) return;
    rule_ = DropoutRule(dropout);
    start_ = share.start(&SoftmaxOffsets::index);
    // Kept from the optimiser, which would rather multiply it out again for every vector.
    advance_ = share.advance(&SoftmaxOffsets::index);
    asm("" : "+l"(advance_));
  }

  // Whether every vector is made of whole blocks of the generator.
  __device__ __forceinline__ bool is_packed() const {
    return F::kWidth >= 4 && share_.stride().index == 1 && share_.is_contiguous(1) &&
           (start_ | advance_) % 4 == 0;
  }

  // Zeroes the dropped elements, if is_packed().
  __device__ __forceinline__ typename F::Values drop_packed(int step, typename F::Values values) const {
    const uint64_t first = start_ + step * advance_;
    for (int i = 0; i + 4 <= F::kWidth; i += 4) {
      const auto block = block_at(first + i);
      for (int j = 0; j < 4; ++j) values[i + j] = block.word[j] > rule_.threshold ? values[i + j] : 0;
    }
    return values;
  }

  // A bit for each element that is kept.
  __device__ __forceinline__ unsigned kept(int step) const {
    const uint64_t first = share_.offset(&SoftmaxOffsets::index, start_, step);
    const int64_t stride = share_.stride().index;
    unsigned kept = 0;
#pragma unroll 1
    for (int i = 0; i < F::kWidth;) {
      const uint64_t index = first + i * stride;
      const int word = static_cast<int>(index % 4);
      const auto block = block_at(index - word);
      unsigned four = 0;
      for (int j = 0; j < 4; ++j) four |= block.word[j] > rule_.threshold ? 1U << j : 0;
      kept |= (four >> word & (stride == 1 ? 15 : 1)) << i;
      i += stride == 1 ? 4 - word : 1;
    }
    return kept;
  }

 private:
  __device__ __forceinline__ PhiloxBlock<uint32_t> block_at(uint64_t index) const {
    return rule_.words(static_cast<uint32_t>(index), static_cast<uint32_t>(index >> 32), WideMultiply{});
  }

  const Share<F>& share_;
  DropoutRule rule_;
  int64_t start_ = 0;
  int64_t advance_ = 0;
};

}  // namespace seqkern::cuda::softmax
