// Where a warp's finished strip of dK or dV goes.
#pragma once

#include "cuda/attention/hopper/backward/storage.cuh"
#include "cuda/attention/hopper/backward/turns.cuh"
#include "cuda/attention/transpose.cuh"
#include "cuda/pairs.cuh"

namespace seqkern::cuda::hopper::backward {

// 16 keys, and as many channels as a thread's registers cover.
template <class Config>
class KeyStrip {
 public:
  __device__ __forceinline__ KeyStrip(const Job& job, const Arguments& arguments, int row, int part)
      : job_(job), first_key_(job.first_key + row), part_(part) {
    if constexpr (Config::kGathers) {
      goes_to_sums_ = job.is_gathered && job.first_key == 0;
      for (int r = 0; r < 2; ++r) {
        is_hidden_[r] = job.hides(key(r) - job.first_key);
        tokens_[r] = Config::Walk::token_of(arguments, job, key(r) - job.first_key);
      }
    }
  }

  // Goes through `sums` if there are any.
  template <int kCount>
  __device__ __forceinline__ void deliver(float (&values)[kCount], float factor, const HeadsView& gradient,
                                          int64_t channels, const OrderedSums& sums) const {
    if (!gradient) return;
    // A key past the length, or a hidden one, has a gradient of 0, even beside a query that holds NaN.
    if (__any_sync(kAllLanes, is_hidden(1) || (Config::kGathers && is_hidden(0)))) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) values[i] = is_hidden(i / 2 % 2) ? 0 : values[i];
    }
#pragma unroll
    for (float& value : values) value *= factor * validity_;
    if (Config::kGathers ? goes_to_sums_ : static_cast<bool>(sums.sums)) {
      add(values, sums);
    } else {
      write(values, gradient, static_cast<int>(channels));
    }
  }

 private:
  using T = typename Config::T;

  __device__ __forceinline__ int key(int r) const { return first_key_ + threadIdx.x % kWarpSize / 4 + 8 * r; }
  __device__ __forceinline__ bool is_hidden(int r) const {
    return Config::kGathers ? is_hidden_[r] : key(r) >= visible_keys_;
  }
  __device__ __forceinline__ int token(int r) const { return Config::kGathers ? tokens_[r] : key(r); }

  template <int kCount>
  __device__ __forceinline__ void write(const float (&values)[kCount], const HeadsView& gradient,
                                        int channels) const {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      T* row = static_cast<T*>(gradient.data) + gradient.offset(origin_, head_, token(r));
#pragma unroll
      for (int first = 0; first < kCount; first += 16) {
        uint32_t pairs[4];
#pragma unroll
        for (int j = 0; j < 4; ++j)
          pairs[j] = pack<T>(values[first + 4 * j + 2 * r], values[first + 4 * j + 2 * r + 1]);
        const uint4 eight = transpose_among_four(pairs);
        const int channel = 2 * (part_ * kCount + first) + threadIdx.x % 4 * 8;
        if (token(r) < keys_ && channel < channels) *reinterpret_cast<uint4*>(row + channel) = eight;
      }
    }
  }

  template <int kCount>
  __device__ __forceinline__ void add(const float (&values)[kCount], const OrderedSums& to) const {
    const GradientSums& sums = to.sums;
    // A gathered tile fills a thread's first row before its second, and its sums take no turns.
    if (Config::kGathers ? is_hidden(0) : uniform(first_key_ >= keys_)) return;
    const int lane = threadIdx.x % kWarpSize;
    const uint32_t strip = sums.strip_of(job_.index, origin_, head_, first_key_);
    int* counter = to.turns + strip * kTurnsPerStrip + part_;
    if (!Config::kGathers && to.turns) wait_for_turn(*counter, job_.turn);
    const int first_channel = 2 * part_ * kCount;
    auto* fragments = reinterpret_cast<float4*>(sums.fragment(strip, first_channel)) + lane;
#pragma unroll
    for (int i = 0; i < kCount; i += 4) {
      if (first_channel + 2 * i >= sums.channels) break;
      atomicAdd(fragments + i / 4 * kWarpSize, {values[i], values[i + 1], values[i + 2], values[i + 3]});
    }
    if (!Config::kGathers && to.turns) end_turn(*counter, job_.turn);
  }

  const Job& job_;
  int first_key_;
  int part_;  // Of the channels, where the warpgroups divide them.
  int origin_ = job_.k_origin;
  int head_ = job_.kv_head;
  int keys_ = job_.k_len;
  int visible_keys_ = job_.key_count;
  float validity_ = job_.validity;
  bool goes_to_sums_ = false;  // These three for a walk that gathers.
  bool is_hidden_[2] = {};
  int tokens_[2] = {};
};

}  // namespace seqkern::cuda::hopper::backward
