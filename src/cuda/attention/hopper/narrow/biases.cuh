// The distance biases of a tile in decoding. It finds for itself which keys they hide, since a kernel for
// that would cost more than they do.
#pragma once

#include "cuda/attention/bias_line.cuh"
#include "cuda/attention/hopper/narrow/tiles.cuh"

namespace seqkern::cuda::hopper::narrow {

// Only warps that have rows call `read` and `add_to`.
class Biases {
 public:
  struct Storage {
    uint64_t seen_keys[kThreads / kWarpSize];
  };

  __device__ __forceinline__ explicit Biases(int rows) : has_neighbours_(rows > kWarpRows) {}

  // A step ahead of their use. line_of(row) gives the BiasLine of one of the thread's two rows, from its
  // first column on.
  template <class LineOf>
  __device__ __forceinline__ void read(LineOf line_of) {
    constexpr int kLastStep = column_of(kValues - 1);
    const BiasLine lines[2] = {line_of(0), line_of(1)};
    const bool was_before = is_before_;
    is_before_ = __all_sync(kAllLanes, lines[0].column(kLastStep) == 0 && lines[1].column(kLastStep) == 0);
    if (was_before && is_before_) return;
    const float* runs[2] = {lines[0].run_to(kLastStep), lines[1].run_to(kLastStep)};
    if (__all_sync(kAllLanes, runs[0] && runs[1])) {
#pragma unroll
      for (int i = 0; i < kValues; ++i) values_[i] = __ldca(runs[row_of(i)] + column_of(i));
    } else {
#pragma unroll
      for (int i = 0; i < kValues; ++i) values_[i] = lines[row_of(i)].at(column_of(i));
    }
  }

  // hide(scores) sets those to -inf that the band hides.
  template <class Hide>
  __device__ __forceinline__ void add_to(Values& scores, Hide hide) {
    float least[4] = {};
#pragma unroll
    for (int i = 0; i < kValues; ++i) {
      scores[i] += values_[i];
      least[i % 4] = fminf(least[i % 4], values_[i]);
    }
    hide(scores);
    has_infinity_ =
        __any_sync(kAllLanes, fminf(fminf(least[0], least[1]), fminf(least[2], least[3])) == -INFINITY);
    if (!has_infinity_ && !has_neighbours_) return;
    uint32_t halves[2] = {};
#pragma unroll
    for (int i = 0; i < kValues; ++i) {
      if (values_[i] == -INFINITY) scores[i] = -INFINITY;  // A hidden key's score may be NaN.
      halves[column_of(i) / 32] |= scores[i] != -INFINITY ? 1U << column_of(i) % 32 : 0;
    }
    for (uint32_t& half : halves) half = __reduce_or_sync(kAllLanes, half << first_column());
    seen_ = uint64_t{halves[1]} << 32 | halves[0];
  }

  // A bit for each key of that tile which no row sees, if some bias was -inf. The whole warpgroup calls it.
  __device__ __forceinline__ uint64_t unseen_keys(Storage& storage) const {
    uint32_t has_any;
    asm volatile("{.reg .pred p; setp.ne.u32 p, %1, 0; bar.red.or.pred p, %2, %3, p; selp.u32 %0, 1, 0, p;}"
                 : "=r"(has_any)
                 : "r"(uint32_t{has_infinity_}), "n"(kGroupBarrier), "n"(kThreads)
                 : "memory");
    if (has_any == 0) return 0;
    if (threadIdx.x % kWarpSize == 0) storage.seen_keys[threadIdx.x / kWarpSize] = seen_;
    ptx::named_sync(kGroupBarrier, kThreads);
    uint64_t seen = 0;
    for (const uint64_t of_warp : storage.seen_keys) seen |= of_warp;
    return ~seen;
  }

 private:
  bool has_neighbours_;  // Other warps have rows too, and may need to know what this one sees.
  Values values_ = {};
  bool has_infinity_ = false;
  uint64_t seen_ = 0;
  bool is_before_ = false;  // They all are the table's first column.
};

}  // namespace seqkern::cuda::hopper::narrow
