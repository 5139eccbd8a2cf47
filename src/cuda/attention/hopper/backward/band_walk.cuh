// Attention's walk, and the list of its backward kernels. A walk says which queries each tile of keys meets.
// Another pattern of keys is another walk with these members, and the same main loop.
#pragma once

#include "cuda/attention/hopper/backward/kernel.cuh"
#include "cuda/attention/key_gaps.h"

namespace seqkern::cuda::hopper::backward {

struct BandWalk {
  using Arguments = backward::Arguments;  // Or what is derived from them.

  // One that gathers keys also has gather() and token_of(). Its hidden keys may lie anywhere in a tile, and
  // the gradients of a head's first gathered tile go to sums.
  static constexpr bool kGathers = false;
  // With narrow bands, a warpgroup skips the steps that only the other sees.
  static constexpr bool kHasNarrowBands = false;
  static constexpr bool kClearsSums = true;  // Otherwise an earlier kernel has started those of dq.
  // The next kernel then runs beside it. A forward that started so early would be slower by a sixth.
  static constexpr bool kHasCompanion = false;

  // Its own part of shared memory. One warp prepares it.
  struct Shared {
    __device__ __forceinline__ void prepare(const Arguments&) {}
  };

  // The blocks from this many on end at once.
  __device__ __forceinline__ static int working_blocks(const Arguments&) { return gridDim.x; }

  __device__ __forceinline__ static float validity(const Arguments& arguments, const Span& sequence) {
    return cuda::validity(arguments.problem, sequence.valid);
  }

  template <class Config>
  __device__ __forceinline__ static int jobs_of_key_head(const Arguments& arguments, const Storage<Config>&,
                                                         const Span& sequence) {
    return arguments.jobs.of_each_key_head(sequence, Config::kJobKeys);
  }

  // False if the ticket is past the last job.
  template <class Config>
  __device__ __forceinline__ static bool describe(const Arguments& arguments, const Storage<Config>&,
                                                  int ticket, Job& job) {
    const Work work = arguments.jobs.schedule.work(ticket);
    if (!work.exists()) return false;
    job = arguments.jobs.job(work, arguments.problem);
    job.validity = validity(arguments, job);
    hide_unseen_keys<Config>(arguments.problem, job);
    return true;
  }

  __device__ __forceinline__ static uint32_t draw(const Arguments& arguments, WeightDropout rule,
                                                  const WarpStep& at) {
    return draw_dropout(arguments.problem, rule, at);
  }

 private:
  // They may hold NaN, which a weight of 0 would not keep out of the sums. Past the window's end are zeros.
  template <class Config>
  __device__ __forceinline__ static void hide_unseen_keys(const AttentionInputs& inputs, Job& job) {
    const Gaps gaps = key_gaps(inputs, job, job.kv_head);
    const int loaded = inputs.packing ? job.key_count : job.k_len;
#pragma unroll 1
    for (int key = job.first_key; key < min(job.first_key + Config::kJobKeys, loaded); key += 32) {
      const auto before = [&](int end) { return __funnelshift_lc(~0U, 0, max(end - key, 0)); };
      job.hidden[(key - job.first_key) / 32] =
          before(job.first_shift) | (before(loaded) & ~before(job.key_count)) |
          (Config::kHasNotes && gaps.bits && key < job.key_count ? gaps.bits[gaps.first_word + key / 32] : 0);
    }
  }
};

template <class T, int kHeadSize>
void launch_backward(const Queue& queue, Features features, const Arguments& arguments) {
  const auto launch_with = [&](auto listed) {
    launch_kernel<T, kHeadSize, decltype(listed)::value, BandWalk>(queue, arguments);
  };
  if constexpr (kHeadSize == 256) with_one_of<kNarrowValues>(features, launch_with);
  with_features<kHeadSize>(features, launch_with);
}

}  // namespace seqkern::cuda::hopper::backward
