// The works of a step of decoding whose lengths only the device knows, for as few sequences as a warp has
// lanes. Each warp finds its own, which is quicker than a kernel that lists them.
#pragma once

#include "cuda/attention/mma/shape.cuh"
#include "cuda/attention/mma/split_plan.h"
#include "cuda/attention/split_rule.h"
#include "cuda/lanes.cuh"

namespace seqkern::cuda::mma {

struct OwnJob {
  Job job;
  Span sequence;
};

// The job's tile is its place among the works of its head, in which longer sequences come first. A tile of
// queries has works_for(its splits) of them, which the job's `split` then counts. Whole warps call it.
template <class WorksFor>
__device__ __forceinline__ OwnJob find_own(Job job, const Blocks& blocks, const FewSequences& few,
                                           const AttentionInputs& inputs, WorksFor works_for) {
  const int lane = threadIdx.x % kWarpSize;
  const int batch = static_cast<int>(inputs.batch);
  if (!job.exists()) return {job, {}};
  const Span own = blocks.schedule.sequence(few.tiles > 0 ? min(lane, batch - 1) : job.item, inputs);
  // Unlike a shuffle, a reduction tells the compiler that the result is the same in all lanes. Else every
  // branch that depends on it would be compiled as one that may diverge.
  const auto of_lane = [&](int source, int value) {
    return __reduce_add_sync(kAllLanes, lane == source ? value : 0);
  };
  const auto span_of = [&](int source) {
    return Span{{of_lane(source, own.first_shift), of_lane(source, own.last_shift),
                 of_lane(source, own.key_count), of_lane(source, own.valid) != 0},
                of_lane(source, own.index),
                of_lane(source, own.q_origin),
                of_lane(source, own.k_origin),
                of_lane(source, own.q_len),
                of_lane(source, own.k_len)};
  };
  if (few.tiles == 0) return {job, span_of(0)};

  const int keys = lane < batch ? seen_keys(own) : 0;
  const float all_keys = sum_over_lanes(static_cast<float>(keys), kWarpSize) * few.tiles;
  const int splits = inputs.batch_invariant
                         ? Cut::own_splits(keys, own.q_len)
                         : shared_splits(keys, keys_per_split(all_keys, few.works, few.fewest_keys));
  const int works = works_for(splits);
  // Of the sequences before the lane's: their works, and in the upper half the splits that need slots.
  int before = 0;
#pragma unroll 4
  for (int other = 0; other < batch; ++other) {
    const int their_keys = __shfl_sync(kAllLanes, keys, other);
    const int theirs = __shfl_sync(kAllLanes, works + (splits > 1 ? splits << 16 : 0), other);
    before += their_keys > keys || (their_keys == keys && other < lane) ? theirs : 0;
  }
  const int turn = job.tile / few.tiles;
  const int work = turn - (before & 0xFFFF);
  job.item = __ffs(__ballot_sync(kAllLanes, lane < batch && work >= 0 && work < works)) - 1;
  job.tile -= turn * few.tiles;
  job.tiles = few.tiles;
  job.split = of_lane(job.item, work);
  job.splits = max(of_lane(job.item, splits), 1);
  job.first_slot = of_lane(job.item, (before >> 16) * own.q_len);
  return {job, span_of(job.item)};
}

// For a kernel that is launched early, and has a work for each split.
template <class... Meanwhile>
__device__ __forceinline__ OwnJob find_own_split(const Blocks& blocks, const FewSequences& few,
                                                 const AttentionInputs& inputs, Meanwhile... meanwhile) {
  return find_own(Job::following(blocks, meanwhile...), blocks, few, inputs,
                  [](int splits) { return splits; });
}

}  // namespace seqkern::cuda::mma
