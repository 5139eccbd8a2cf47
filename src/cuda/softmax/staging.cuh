// A thread keeps its vectors of an input in shared memory, as they are, in slots that no other thread
// touches. Unlike registers these can be filled without waiting, and indexed by a loop of any length.
#pragma once

#include "cuda/ptx/mma.cuh"
#include "cuda/softmax/share.cuh"

namespace seqkern::cuda::softmax {

// The 16 bytes from `skip` on of the 32 at `aligned`.
__device__ __forceinline__ uint4 load_between(const uint4* aligned, int skip) {
  const uint4 low = aligned[0];
  const uint4 high = aligned[1];
  uint32_t word[] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
  for (int i = 0; i < 6; ++i) word[i] = skip & 8 ? word[i + 2] : word[i];
  for (int i = 0; i < 5; ++i) word[i] = skip & 4 ? word[i + 1] : word[i];
  for (int i = 0; i < 4; ++i) word[i] = __funnelshift_r(word[i], word[i + 1], skip * 8);
  return {word[0], word[1], word[2], word[3]};
}

template <class F>
class Staged {
 public:
  // Starts the copies. Elements that are not live may then hold anything.
  __device__ __forceinline__ Staged(const Share<F>& share, const Input& input, const void* data, DType type,
                                    TensorId tensor, bool widens = false)
      : type_(F::known(type)),
        slots_(shared_memory() + input.staging + threadIdx.x * (widens ? 16 : bytes())),
        pitch_(blockDim.x * (widens ? 16 : bytes())) {
    const int64_t stride = share.stride().*tensor;
    const int64_t start = share.start(tensor);
    const char* from = static_cast<const char*>(data) + (start << size_bits(type_));
    const int64_t distance = share.advance(tensor) << size_bits(type_);
    if (share.is_contiguous(stride) && copy_whole(from, distance, share.steps, input.memory)) return;
#pragma unroll 1
    for (int step = 0; step < share.steps; ++step) {
      replace(step, F::gather(data, type_, share.offset(tensor, start, step), stride, share.live(step)));
    }
  }

  __device__ __forceinline__ char* slot(int step) const { return slots_ + step * pitch_; }
  __device__ __forceinline__ typename F::Values operator[](int step) const {
    return F::load(slot(step), type_);
  }
  __device__ __forceinline__ void replace(int step, const typename F::Values& values) const {
    F::store(slot(step), type_, values);
  }

  // If it `widens`, a slot has room for a vector in the type of the arithmetic.
  __device__ __forceinline__ typename F::Values& widened(int step) const {
    return *reinterpret_cast<typename F::Values*>(slot(step));
  }

 private:
  __device__ __forceinline__ int bytes() const { return F::kWidth << size_bits(type_); }

  // Also copies the neighbours of a row that share a vector with it, so it refuses at the tensor's two ends.
  __device__ __forceinline__ bool copy_whole(const char* from, int64_t distance, int steps,
                                             Range memory) const {
    const auto address = reinterpret_cast<int64_t>(from);
    const int skip = F::kAcross ? 0 : static_cast<int>(address) & (bytes() - 1);
    if constexpr (!F::kAcross) {
      const int64_t begin = address - skip;
      const Range read{begin, begin + (steps - 1) * distance + (skip ? 2 : 1) * bytes()};
      if (distance < 0 || (distance & (bytes() - 1)) != 0 || !memory.contains(read)) return false;
    }
    if (skip == 0 && bytes() == 16) {
#pragma unroll 4
      for (int step = 0; step < steps; ++step, from += distance) ptx::copy_async<16>(slot(step), from, true);
    } else if (skip == 0 && bytes() == 8) {
#pragma unroll 2
      for (int step = 0; step < steps; ++step, from += distance) ptx::copy_async<8>(slot(step), from, true);
    } else if (skip == 0 && bytes() == 4) {
#pragma unroll 2
      for (int step = 0; step < steps; ++step, from += distance) ptx::copy_async<4>(slot(step), from, true);
    } else if (!F::kAcross && bytes() == 16) {
#pragma unroll 2
      for (int step = 0; step < steps; ++step, from += distance) {
        *reinterpret_cast<uint4*>(slot(step)) =
            load_between(reinterpret_cast<const uint4*>(from - skip), skip);
      }
    } else {
      return false;
    }
    return true;
  }

  DType type_;
  char* slots_;
  int pitch_;
};

__device__ __forceinline__ void wait_for_staging() {
  ptx::commit_copies();
  ptx::wait_for_copies();
}

// Writes a thread's vectors of the result.
template <class F>
class Output {
 public:
  __device__ __forceinline__ Output(const SoftmaxCommon& problem, const Share<F>& share)
      : share_(share),
        data_(static_cast<char*>(problem.result)),
        type_(F::known(problem.result_type)),
        distance_(share.advance(&SoftmaxOffsets::result) << size_bits(type_)),
        start_(share.start(&SoftmaxOffsets::result)) {}

  __device__ __forceinline__ int64_t offset(int step) const {
    return share_.offset(&SoftmaxOffsets::result, start_, step);
  }

  __device__ __forceinline__ bool is_packed() const {
    return F::kAcross || (share_.is_contiguous(share_.stride().result) &&
                          F::is_aligned(reinterpret_cast<int64_t>(first()) | distance_, type_));
  }

  // For a vector of only live elements, if is_packed().
  __device__ __forceinline__ void store_whole(int step, const typename F::Values& values) const {
    F::store(first() + step * distance_, type_, values);
  }

  // Elements that are not `kept` become 0.
  __device__ __forceinline__ void store(int step, unsigned kept, const typename F::Values& values) const {
    if constexpr (F::kAcross) return store_whole(step, F::select(kept, values, 0));
    F::scatter(data_, type_, offset(step), share_.stride().result, share_.stored(step),
               F::select(kept, values, 0));
  }

 private:
  __device__ __forceinline__ char* first() const { return data_ + (start_ << size_bits(type_)); }

  const Share<F>& share_;
  char* data_;
  DType type_;
  int64_t distance_;
  int64_t start_;
};

}  // namespace seqkern::cuda::softmax
