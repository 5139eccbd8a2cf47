// Where a warp's finished strip of dK or dV goes.
#pragma once

#include "cuda/attention/hopper/backward/storage.cuh"
#include "cuda/attention/hopper/backward/turns.cuh"
#include "cuda/attention/hopper/windows.h"
#include "cuda/attention/transpose.cuh"
#include "cuda/pairs.cuh"

namespace seqkern::cuda::hopper::backward {

// Of 16 keys.
template <class Config>
class KeyStrip {
 public:
  __device__ __forceinline__ KeyStrip(const Job& job, const Arguments& arguments, int row)
      : arguments_(arguments), job_(job), row_(row) {
    if constexpr (Config::kGathers) {
      goes_to_sums_ = job.is_gathered && job.first_key == 0;
      for (int r = 0; r < 2; ++r) is_hidden_[r] = job.hides(key(r) - job.first_key);
      is_sent_ = is_sent_ && !__any_sync(kAllLanes, job.is_gathered || is_hidden_[0] || is_hidden_[1]);
    }
  }

  // Goes through `sums` if there are any. spare_tile() gives one whose rows of this warp are free until the
  // copy engine has read them.
  template <int kCount, class SpareTile>
  __device__ __forceinline__ void deliver(float (&values)[kCount], float factor, const HeadsView& gradient,
                                          int64_t channels, const OrderedSums& sums,
                                          const ptx::TensorMap& map, SpareTile spare_tile) const {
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
    } else if (is_sent_) {
      if constexpr (Config::kSendsStrips) send(values, spare_tile(), map);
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
  __device__ __forceinline__ int token(int r) const {
    if constexpr (Config::kGathers) {
      return Config::Walk::token_of(arguments_, job_, key(r) - job_.first_key);
    } else {
      return key(r);
    }
  }

  template <int kCount, class Tile>
  __device__ __forceinline__ void send(const float (&values)[kCount], Tile& tile,
                                       const ptx::TensorMap& map) const {
#pragma unroll
    for (int first = 0; first < kCount; first += 8) {
      uint32_t pairs[4];
#pragma unroll
      for (int j = 0; j < 4; ++j) pairs[j] = pack<T>(values[first + 2 * j], values[first + 2 * j + 1]);
      tile.write_block(row_, 2 * first, pairs);
    }
    ptx::fence_async_shared();
    __syncwarp();
    if (ptx::elect_one() && first_key_ < keys_) {
      Span all = job_;  // Keys past the length have a gradient too.
      all.key_count = keys_;
      const Window window = Window::of_keys(arguments_.problem, all);
      tile.store(map, {window.batch, head_, first_key_ + window.shift, 0}, row_);
      ptx::bulk_commit();
    }
  }

  template <int kCount>
  __device__ __forceinline__ void write(const float (&values)[kCount], const HeadsView& gradient,
                                        int channels) const {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int own_token = token(r);
      T* row = static_cast<T*>(gradient.data) + gradient.offset(origin_, head_, own_token);
#pragma unroll
      for (int first = 0; first < kCount; first += 16) {
        uint32_t pairs[4];
#pragma unroll
        for (int j = 0; j < 4; ++j)
          pairs[j] = pack<T>(values[first + 4 * j + 2 * r], values[first + 4 * j + 2 * r + 1]);
        const uint4 eight = transpose_among_four(pairs);
        const int channel = 2 * first + threadIdx.x % 4 * 8;
        if (own_token < keys_ && channel < channels)
          __stwb(reinterpret_cast<uint4*>(row + channel), eight);  // The compiler would split an assignment.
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
    int* counter = to.turns + strip;
    if (!Config::kGathers && to.turns) wait_for_turn(*counter, job_.turn);
    auto* fragments = reinterpret_cast<float4*>(sums.fragment(strip, 0)) + lane;
#pragma unroll
    for (int i = 0; i < kCount; i += 4) {
      if (2 * i >= sums.channels) break;
      atomicAdd(fragments + i / 4 * kWarpSize, {values[i], values[i + 1], values[i + 2], values[i + 3]});
    }
    if (!Config::kGathers && to.turns) end_turn(*counter, job_.turn);
  }

  const Arguments& arguments_;
  const Job& job_;
  int row_;
  int first_key_ = job_.first_key + row_;
  int origin_ = job_.k_origin;
  int head_ = job_.kv_head;
  int keys_ = job_.k_len;
  int visible_keys_ = job_.key_count;
  float validity_ = job_.validity;
  bool is_sent_ = Config::kSendsStrips;
  bool goes_to_sums_ = false;  // These two for a walk that gathers.
  bool is_hidden_[2] = {};
};

}  // namespace seqkern::cuda::hopper::backward
