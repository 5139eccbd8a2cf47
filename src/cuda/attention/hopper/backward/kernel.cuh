// Attention's backward on Hopper: one persistent block a multiprocessor, with four warpgroups.
//
// Two hold dK and dV, one computes dQ, and the last drives the copy engine. They meet only in
// rings of buffers, so that while one does arithmetic the others keep the tensor cores busy.
#pragma once

#include "cuda/attention/hopper/backward/key_gradients.cuh"
#include "cuda/attention/hopper/backward/loader.cuh"
#include "cuda/attention/hopper/backward/query_gradients.cuh"
#include "cuda/attention/hopper/backward/rounding.cuh"
#include "cuda/ptx/dependent_launch.cuh"

namespace seqkern::cuda::hopper::backward {

inline constexpr int kThreads = 4 * ptx::kWarpgroupThreads;

// One warp calls it.
template <class Config>
__device__ __forceinline__ void prepare(const Arguments& arguments, Storage<Config>& shared) {
  if constexpr (Config::kScalesChannels) shared.channel_scales.load(arguments.problem);
  if constexpr (Config::kIsLongformer) {
    int most = 0;
    for (int item = threadIdx.x; item < arguments.problem.batch; item += kWarpSize)
      most = max(most, LongformerSchedule::tiles_needed(arguments.tokens, item));
    most = __reduce_max_sync(kAllLanes, most);
    if (threadIdx.x == 0) shared.gathered_tiles = most;
  }
  for (int i = threadIdx.x; i < sizeof(shared.zeros) / sizeof(float); i += kWarpSize) shared.zeros[i] = 0;
  if (threadIdx.x != 0) return;
  shared.strips_taken = 0;
  shared.findings = __ldcg(arguments.statistics.findings);
  constexpr int kKeyWarps = Config::kKeyGroups * kWarpgroupWarps;
  const int computing_warps = kKeyWarps + (arguments.dq.sums ? kWarpgroupWarps : 0);
  for (auto& barrier : shared.added) barrier.init(kWarpgroupWarps);
  shared.job_ring.init(computing_warps + (arguments.dq.sums ? 1 : 0) +
                       (arguments.is_mask_staged ? Config::kKeyGroups : 0));
  shared.key_ring.init(computing_warps);
  shared.step_ring.init(kKeyWarps);
  shared.dscore_ring.init(kWarpgroupWarps, Config::kJobKeys / GradientSums::kStripRows);
  for (auto& ring : shared.mask_rings) ring.init(kWarpgroupWarps);
  ptx::fence_barrier_init();

  shared.scale = Config::kScalesChannels ? shared.channel_scales.largest : arguments.scale;
  if constexpr (Config::kIsGeneral) {
    shared.product_factor = product_factor(shared.scale, arguments.softcap);
    shared.dropout = DropoutRule(arguments.problem.dropout);
    shared.kept_scale = static_cast<float>(shared.dropout.kept_scale());
  }
}

template <class Config>
__global__ void __launch_bounds__(kThreads, 1) backward_kernel(const __grid_constant__ Arguments arguments) {
  extern __shared__ __align__(1024) unsigned char backward_memory[];
  // Hides the address's origin from the compiler, which would otherwise derive it anew in every step.
  const int address = uniform(ptx::shared_address(backward_memory));
  auto& shared = *static_cast<Storage<Config>*>(__cvta_shared_to_generic(address));
  if constexpr (Config::kIsLongformer) {
    ptx::let_next_kernel_start();
    if (blockIdx.x >= arguments.division.working_blocks(gridDim.x, arguments.tokens)) return;
  } else {
    ptx::await_previous_kernel();
  }
  if (threadIdx.x < kWarpSize) prepare(arguments, shared);
  __syncthreads();

  // The four shares add up to the 512 registers that there are for every 128 threads.
  const int group = ptx::warpgroup_index();
  if (group < Config::kKeyGroups) {
    ptx::grow_registers<208>();
    // Even branches that are never taken slow a short step.
    if (Config::kIsGeneral || uniform(shared.findings) != 0) {
      KeyGradients<Config, true>(arguments, shared, group).run();
    } else if constexpr (!Config::kIsGeneral) {
      KeyGradients<Config, false>(arguments, shared, group).run();
    }
    round_finished_strips(arguments, shared);
  } else if (group == Config::kKeyGroups) {
    ptx::shrink_registers<64>();
    if (arguments.dq.sums) QueryGradients<Config>(arguments, shared).run();
  } else {
    ptx::shrink_registers<32>();
    const int warp = uniform(threadIdx.x / kWarpSize % kWarpgroupWarps);
    if (warp == Config::kKeyGroups) {
      if (ptx::elect_one()) Loader<Config>(arguments, shared).run();
    } else {
      if constexpr (Config::kStagesMask) {
        if (arguments.is_mask_staged && warp < Config::kKeyGroups) load_masks(arguments, shared, warp);
      }
      if (warp > Config::kKeyGroups && arguments.dq.sums) report_jobs(arguments, shared);
      round_finished_strips(arguments, shared);
    }
  }
}

template <class Config>
void launch_variant(const Queue& queue, const Arguments& arguments) {
  static_assert(sizeof(Storage<Config>) <= 227 << 10);
  const int64_t blocks = lesser(arguments.schedule.jobs(), queue.device.multiprocessors);
  launch(queue, backward_kernel<Config>,
         {.blocks = blocks,
          .threads = kThreads,
          .shared_memory = sizeof(Storage<Config>),
          .early = !Config::kIsLongformer},
         arguments);
}

template <class T, int kHeadSize>
void launch_kernel(const Queue& queue, Variant variant, const Arguments& arguments) {
  using enum Variant;
  switch (variant) {
    case kPlain: return launch_variant<Config<T, kHeadSize, kPlain>>(queue, arguments);
    case kCap: return launch_variant<Config<T, kHeadSize, kCap>>(queue, arguments);
    case kMask: return launch_variant<Config<T, kHeadSize, kMask>>(queue, arguments);
    case kCapAndMask: return launch_variant<Config<T, kHeadSize, kCapAndMask>>(queue, arguments);
    case kGeneral: return launch_variant<Config<T, kHeadSize, kGeneral>>(queue, arguments);
    case kChannelScale: return launch_variant<Config<T, kHeadSize, kChannelScale>>(queue, arguments);
  }
}

template <class T, int kHeadSize>
void launch_longformer_kernel(const Queue& queue, const Arguments& arguments) {
  static_assert(job_keys_of(kHeadSize) == kLongformerJobKeys);
  if (arguments.problem.has_dropout) {
    launch_variant<Config<T, kHeadSize, Variant::kGeneral, true>>(queue, arguments);
  } else {
    launch_variant<Config<T, kHeadSize, Variant::kPlain, true>>(queue, arguments);
  }
}

}  // namespace seqkern::cuda::hopper::backward
