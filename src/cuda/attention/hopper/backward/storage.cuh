// The backward's tile sizes and shared memory.
#pragma once

#include <cstdint>
#include <type_traits>

#include "backend/attention/weight_dropout.h"
#include "cuda/attention/hopper/backward/arguments.h"
#include "cuda/attention/hopper/channel_scales.cuh"
#include "cuda/attention/scores.cuh"
#include "cuda/launch.cuh"
#include "cuda/ptx/ring.cuh"
#include "cuda/ptx/swizzled_tile.cuh"

namespace seqkern::cuda::hopper::backward {

// band_walk.cuh says what a Walk is.
template <class Element, int kSize, Features kFeatures, class ItsWalk>
struct Config {
  using T = Element;
  using Walk = ItsWalk;
  static constexpr int kHeadSize = kSize;
  static constexpr bool kGathers = Walk::kGathers;
  static constexpr bool kIsGeneral = has(kFeatures, kGeneral);
  static constexpr bool kMayDrop = has(kFeatures, kGeneral | kDropout);
  static constexpr bool kMayCap = has(kFeatures, kCap);
  static constexpr bool kMayMask = has(kFeatures, kMask);
  static constexpr bool kMayBias = has(kFeatures, kBias);
  static constexpr bool kHasNotes = kMayMask || kMayBias;
  static constexpr bool kScalesChannels = has(kFeatures, kChannelScale);

  // A cap alone keeps every lse small. Under a scale per channel, another backward takes coarse rows over.
  static constexpr bool kMayShift = kFeatures != kCap && !kScalesChannels;

  static constexpr int kKeyGroups = 2;  // Warpgroups that compute dK and dV.
  static constexpr int kJobKeys = job_keys_of(kHeadSize);
  static constexpr bool kDividesGradients = kJobKeys == ptx::kWgmmaRows;
  static constexpr int kKeySize = has(kFeatures, kNarrowValues) ? 192 : kHeadSize;
  static constexpr int kValueSize = has(kFeatures, kNarrowValues) ? 128 : kHeadSize;
  static constexpr bool kStagesMask = kMayMask && can_stage_mask(kHeadSize, kScalesChannels);
  static constexpr bool kSendsStrips = sends_strips(kHeadSize) && !kMayMask;  // It takes a third stage of dS.
  static constexpr bool kHasSpareRegisters = kHeadSize == 64;

  // As many as fit.
  static constexpr int kPlainStages = kKeySize == 64 ? 4 : kKeySize < 256 ? 3 : 2;
  static constexpr int kStepStages = kPlainStages - (kScalesChannels ? 1 : 0);
  static constexpr bool kMasksTakeStage = kStagesMask && kHeadSize > 64;  // In the calls that stage one.
  static constexpr int kKeyStages = kHeadSize == 64 ? 2 : 1;
  static constexpr int kSumStages = kKeySize == 256 ? 1 : 2;

  // Of a warpgroup's keys, in the job's tile.
  __device__ __forceinline__ static int first_row(int group) {
    return kDividesGradients ? 0 : group * ptx::kWgmmaRows;
  }
};

inline constexpr int kWarpgroupWarps = ptx::kWarpgroupThreads / kWarpSize;
// A thread's share of a warpgroup's 64 keys by a step's queries.
inline constexpr int kStepScores = kStepQueries / 2;
// dQ is computed and sent this many channels at a time.
inline constexpr int kChunkChannels = 64;

// Tells the compiler that all lanes agree, which keeps loops and addresses in uniform registers.
__device__ __forceinline__ int uniform(int value) { return __shfl_sync(kAllLanes, value, 0); }

__device__ __forceinline__ QuerySteps uniform(const QuerySteps& steps) {
  return {uniform(steps.first_head), uniform(steps.heads), uniform(steps.first_query), uniform(steps.tiles)};
}

static_assert(StepStatistics::kRows == kStepQueries);

// Under a mask only the loader knows which steps a job takes, and passes these on with their tiles.
struct alignas(16) StepPlace {
  int head;
  int query;
  int turn;  // Among the jobs that add to its dq.
  int bias_corner;
};

struct StepNote : StepPlace {
  static constexpr uint32_t kFirstIsPartial = 16;  // The band hides some of the first warpgroup's scores.
  static constexpr uint32_t kStartsHead = 64;      // Of those that have a mask of their own.

  BiasTable::Line bias_line;
  uint32_t flags;  // Two bits for each warpgroup's TileKind, and then the above.

  __device__ __forceinline__ static TileKind kind_in(uint32_t flags, int group) {
    return flags >> 2 * group & kMixedTile;
  }
};

template <class Config>
struct Storage {
  using T = typename Config::T;
  template <int kChannels>
  using KeyTile = ptx::SwizzledTile<T, Config::kJobKeys, kChannels>;
  template <int kChannels>
  using QueryTile = ptx::SwizzledTile<T, kStepQueries, kChannels>;
  using ScoreTile = ptx::SwizzledTile<T, Config::kJobKeys, kStepQueries>;
  // A job stays until its dQ is in the sums. With a third, short ones need not wait for that.
  static constexpr int kJobStages = Config::kHasNotes ? 2 : 3;
  static constexpr int kScoreStages = Config::kHeadSize == 64 && !Config::kMayMask ? 3 : 2;

  struct Keys {
    KeyTile<Config::kKeySize> k;
    KeyTile<Config::kValueSize> v;
  };
  struct ScaledKeys : Keys {
    KeyTile<Config::kKeySize> k_remainder;
  };
  struct Queries {
    QueryTile<Config::kKeySize> q;
    QueryTile<Config::kValueSize> dout;
  };
  union Mask {
    ptx::SwizzledTile<uint8_t, kStepQueries, ptx::kWgmmaRows> booleans;
    ptx::SwizzledTile<T, kStepQueries, ptx::kWgmmaRows> halves;
    ptx::SwizzledTile<float, kStepQueries, ptx::kWgmmaRows> floats;
  };
  // The loader is fewer steps ahead of dQ.
  static constexpr int kPlaces = 8;
  static_assert(kPlaces > Config::kStepStages + kScoreStages);

  struct Notes {
    StepNote of_steps[Config::kStepStages];
    StepPlace for_dq[kPlaces];
  };
  struct Absent {};

  std::conditional_t<Config::kScalesChannels, ScaledKeys, Keys> keys[Config::kKeyStages];
  Queries queries[Config::kStepStages];
  [[no_unique_address]] std::conditional_t<Config::kStagesMask && !Config::kMasksTakeStage,
                                           Mask[Config::kKeyGroups], Absent>
      masks;
  ScoreTile dscores[kScoreStages];
  float4 dq_chunks[kWarpgroupWarps][Config::kSumStages][kChunkChannels / GradientSums::kFragmentChannels]
                  [kWarpSize];
  StepStatistics statistics[Config::kStepStages];
  [[no_unique_address]] std::conditional_t<Config::kHasNotes, Notes, Absent> notes;
  alignas(16) float zeros[kStepQueries];
  Job jobs[kJobStages];  // One without heads ends the kernel.
  WeightDropout dropout;
  float kept_scale;
  float scale;
  float product_factor;
  int findings;  // Those of the RowStatistics.
  [[no_unique_address]] typename Config::Walk::Shared walk;
  int tiles_taken;
  ChannelScales<Config::kScalesChannels ? Config::kHeadSize : 1> channel_scales;

  ptx::RingBarriers<kJobStages, ptx::Release::kByLane> job_ring;
  ptx::RingBarriers<Config::kKeyStages> key_ring;
  ptx::RingBarriers<Config::kStepStages, ptx::Release::kByLane> step_ring;
  ptx::RingBarriers<kScoreStages> dscore_ring;
  ptx::RingBarriers<1> mask_rings[Config::kKeyGroups];
  ptx::Mbarrier added[kJobStages];  // A job's dQ has reached the sums.

  __device__ __forceinline__ Mask& mask_of(int group) {
    if constexpr (Config::kMasksTakeStage) {
      static_assert(sizeof(Mask[Config::kKeyGroups]) <= sizeof(Queries));
      return reinterpret_cast<Mask*>(&queries[Config::kStepStages - 1])[group];
    } else {
      return masks[group];
    }
  }

  __device__ __forceinline__ static void advance_step(ptx::RingPosition<Config::kStepStages>& position,
                                                      const Arguments& arguments) {
    if (Config::kMasksTakeStage && arguments.is_mask_staged && position.stage == Config::kStepStages - 2)
      ++position.stage;
    position.advance();
  }
};

// Calls visit(job) for the block's jobs, as the loader takes them.
template <class Config, class Visit>
__device__ __forceinline__ void for_each_job(Storage<Config>& shared, Visit visit) {
  for (ptx::RingPosition<Storage<Config>::kJobStages> position;; position.advance()) {
    shared.job_ring.wait_full(position);
    const Job& job = shared.jobs[position.stage];
    if (uniform(job.steps.heads) == 0) return;
    visit(job);
    shared.job_ring.release(position);
  }
}

}  // namespace seqkern::cuda::hopper::backward
