// Where a thread's values lie in a step's tile of scores.
//
// The tile is transposed: value 4 j + 2 r + c belongs to the thread's r-th key and to the step's query
// 8 j + 2 (lane % 4) + c.
#pragma once

#include "cuda/attention/hopper/backward/storage.cuh"

namespace seqkern::cuda::hopper::backward {

using StepValues = float[kStepScores];
using StepPairs = uint32_t[kStepScores / 2];

// A statistic of a thread's 16 queries. Read it well ahead: shared memory serves the tensor cores first.
class QueryValues {
 public:
  QueryValues() = default;
  __device__ __forceinline__ explicit QueryValues(const float* statistic) {
#pragma unroll
    for (int j = 0; j < kStepQueries / 8; ++j) {
      pairs_[j] = *reinterpret_cast<const float2*>(&statistic[8 * j + threadIdx.x % 4 * 2]);
    }
  }

  __device__ __forceinline__ float operator[](int value) const {
    return value % 2 == 0 ? pairs_[value / 4].x : pairs_[value / 4].y;
  }

 private:
  float2 pairs_[kStepQueries / 8];
};

// A step as one warp sees it.
struct WarpStep {
  const Job& job;
  const StepStatistics& statistics;
  const int& head;  // Under a mask these two stay in shared memory, as few steps need them.
  const int& query;
  bool is_partial;  // The pattern hides some of the warpgroup's scores.
  int group;
  int row;             // Of the warp's 16 keys, in the job's tile.
  uint32_t flags = 0;  // Those of its StepNote.

  __device__ __forceinline__ static int column(int value) {
    return value / 4 * 8 + threadIdx.x % 4 * 2 + value % 2;
  }
  __device__ __forceinline__ int row_of(int value) const {
    return row + threadIdx.x % kWarpSize / 4 + value / 2 % 2 * 8;
  }
  __device__ __forceinline__ int key(int value) const { return job.first_key + row_of(value); }

  __device__ __forceinline__ const float* shifts(const Arguments& arguments) const {
    return arguments.workspace.statistics.tile_of(job.index, job.q_origin, head, query).shift;
  }

  // Bit i says whether the pattern lets value i be seen.
  __device__ __forceinline__ uint32_t visible_values() const {
    // The bits of the first key's values with queries before `end`.
    const auto before = [&](int end) {
      const int columns = min(max(end - query - column(0), 0), kStepQueries);
      const int bits = columns / 8 * 4 + min(columns % 8, 2);
      return __funnelshift_lc(~0U, 0, bits) & 0x33333333U;
    };
    const auto of_key = [&](int index) {
      return index < job.key_count ? before(index - job.first_shift + 1) & ~before(index - job.last_shift)
                                   : 0;
    };
    return of_key(key(0)) | of_key(key(2)) << 2;
  }

  // Bits 0 and 8 say whether the job hides the thread's first and second key.
  __device__ __forceinline__ uint32_t hidden_keys() const {
    const uint32_t first = row_of(0);
    return job.hidden[first / 32] >> first % 32;
  }
};

}  // namespace seqkern::cuda::hopper::backward
