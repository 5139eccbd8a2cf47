// Attention's backward on Hopper: one persistent block a multiprocessor, with four warpgroups.
//
// Two hold dK and dV, one computes dQ, and the last drives the copy engine. They meet only in rings of
// buffers, so that while one does arithmetic the others keep the tensor cores busy.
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
  shared.walk.prepare(arguments);
  for (int i = threadIdx.x; i < sizeof(shared.zeros) / sizeof(float); i += kWarpSize) shared.zeros[i] = 0;
  if (threadIdx.x != 0) return;
  shared.tiles_taken = 0;
  shared.findings = __ldcg(arguments.workspace.statistics.findings);
  constexpr int kKeyWarps = Config::kKeyGroups * kWarpgroupWarps;
  const int computing_warps = kKeyWarps + (arguments.workspace.dq.sums ? kWarpgroupWarps : 0);
  for (auto& barrier : shared.added) barrier.init(kWarpgroupWarps);
  shared.job_ring.init(computing_warps + (arguments.workspace.dq.sums ? 1 : 0) +
                       (arguments.is_mask_staged ? Config::kKeyGroups : 0));
  shared.key_ring.init(computing_warps);
  shared.step_ring.init(kKeyWarps);
  shared.dscore_ring.init(kWarpgroupWarps, Config::kJobKeys / GradientSums::kStripRows);
  for (auto& ring : shared.mask_rings) ring.init(kWarpgroupWarps);
  ptx::fence_barrier_init();

  shared.scale = Config::kScalesChannels ? shared.channel_scales.largest : arguments.scale;
  if constexpr (Config::kMayDrop) {
    shared.product_factor = Config::kScalesChannels
                                ? arguments.score_rule.times(shared.scale).product_factor()
                                : arguments.product_factor;
    shared.dropout = WeightDropout(arguments.problem.dropout);
    shared.kept_scale = static_cast<float>(shared.dropout.kept_scale());
  }
}

template <Held kHeld, class Config>
__device__ __forceinline__ void hold_gradients(const Arguments& arguments, Storage<Config>& shared,
                                               int group) {
  // Even branches that are never taken slow a short step. The warpgroup with dV alone has time to spare.
  constexpr bool kAlwaysLooks = Config::kIsGeneral || kHeld == Held::kOfValues;
  if (kAlwaysLooks || uniform(shared.findings) != 0) {
    KeyGradients<Config, kHeld, true>(arguments, shared, group).run();
  } else if constexpr (!kAlwaysLooks) {
    KeyGradients<Config, kHeld, false>(arguments, shared, group).run();
  }
}

template <class Config>
__global__ void __launch_bounds__(kThreads, 1)
    backward_kernel(const __grid_constant__ typename Config::Walk::Arguments arguments) {
  extern __shared__ __align__(1024) unsigned char backward_memory[];
  // Hides the address's origin from the compiler, which would otherwise derive it anew in every step.
  const int address = uniform(ptx::shared_address(backward_memory));
  auto& shared = *static_cast<Storage<Config>*>(__cvta_shared_to_generic(address));
  ptx::await_previous_kernel();
  if constexpr (Config::Walk::kHasCompanion) ptx::let_next_kernel_start();
  if (blockIdx.x >= Config::Walk::working_blocks(arguments)) return;
  if (threadIdx.x < kWarpSize) prepare(arguments, shared);
  __syncthreads();

  // The four shares add up to the 512 registers that there are for every 128 threads.
  const int group = ptx::warpgroup_index();
  if (group < Config::kKeyGroups) {
    ptx::grow_registers<208>();
    if constexpr (!Config::kDividesGradients) {
      hold_gradients<Held::kBoth>(arguments, shared, group);
    } else if (group == 0) {
      hold_gradients<Held::kOfKeys>(arguments, shared, 0);
    } else {
      hold_gradients<Held::kOfValues>(arguments, shared, 1);
    }
    round_finished_strips(arguments, shared);
  } else if (group == Config::kKeyGroups) {
    ptx::shrink_registers<64>();
    if (arguments.workspace.dq.sums) QueryGradients<Config>(arguments, shared).run();
  } else {
    ptx::shrink_registers<32>();
    const int warp = uniform(threadIdx.x / kWarpSize % kWarpgroupWarps);
    if (warp == Config::kKeyGroups) {
      if (Config::kHasNotes || ptx::elect_one()) Loader<Config>(arguments, shared).run();
    } else {
      if constexpr (Config::kStagesMask) {
        if (arguments.is_mask_staged && warp < Config::kKeyGroups) load_masks(arguments, shared, warp);
      }
      if (warp > Config::kKeyGroups && arguments.workspace.dq.sums) report_jobs(arguments, shared);
      round_finished_strips(arguments, shared);
    }
  }
}

template <class T, int kHeadSize, Features kFeatures, class Walk>
void launch_kernel(const Queue& queue, const typename Walk::Arguments& arguments) {
  using Chosen = Config<T, kHeadSize, kFeatures, Walk>;
  static_assert(sizeof(Storage<Chosen>) <= 227 << 10);
  launch(queue, backward_kernel<Chosen>,
         {.blocks = lesser(arguments.jobs.schedule.tickets(), queue.device.multiprocessors),
          .threads = kThreads,
          .shared_memory = sizeof(Storage<Chosen>),
          .early = true},
         arguments);
}

}  // namespace seqkern::cuda::hopper::backward
