// Attention's forward on Hopper. One block per multiprocessor stays for the whole call. Its first warpgroup
// only issues copies, and hands most of its registers to the others.
#pragma once

#include "cuda/attention/hopper/forward/attender.cuh"
#include "cuda/ptx/dependent_launch.cuh"

namespace seqkern::cuda::hopper::forward {

template <class Config>
inline constexpr int kForwardThreads = (1 + Config::kGroups) * ptx::kWarpgroupThreads;

template <class Config>
__global__ void __launch_bounds__(kForwardThreads<Config>, 1)
    forward_kernel(const __grid_constant__ typename Config::Parameters parameters) {
  extern __shared__ __align__(1024) unsigned char shared_memory[];
  auto& storage = *reinterpret_cast<Storage<Config>*>(shared_memory);
  const int warp = __shfl_sync(kAllLanes, static_cast<int>(threadIdx.x / kWarpSize), 0);

  if (warp == 0 && ptx::elect_one()) {
    ptx::prefetch_map(parameters.k);
    ptx::prefetch_map(parameters.q);
    ptx::prefetch_map(parameters.v);
    storage.init_barriers(parameters);
  }
  if constexpr (Config::kCountsByOnes) {
    if (warp == 2) storage.fill_ones();
  }
  ptx::follow_previous_kernel();
  if (blockIdx.x >= Config::Walk::working_blocks(parameters)) return;
  if constexpr (Config::kChannelScale) {
    if (warp == 1) storage.channel_scales.load(parameters.problem);
  }
  __syncthreads();

  if (warp < 4) {
    ptx::shrink_registers<Config::kGroups == 2 ? 40 : 32>();
    Config::Walk::load(parameters, storage, warp);
  } else {
    ptx::grow_registers<Config::kGroups == 2 ? 232 : 160>();
    Attender<Config>(parameters, storage, warp - 4).run();
  }
}

// General kernels count their weights so cheaply that they always do.
template <class T, int kHeadSize, Features kFeatures, class Walk>
void launch_kernel(const Queue& queue, const typename Walk::Parameters& parameters) {
  if constexpr (Walk::kTrains && !has(kFeatures, kExact | kGeneral)) {
    if (parameters.wants_exact_out)
      return launch_kernel<T, kHeadSize, kFeatures | kExact, Walk>(queue, parameters);
  }
  using Chosen = Config<T, kHeadSize, kFeatures, Walk>;
  static_assert(sizeof(Storage<Chosen>) <= 227 << 10);
  launch(queue, forward_kernel<Chosen>,
         {.blocks = parameters.blocks,
          .threads = kForwardThreads<Chosen>,
          .shared_memory = sizeof(Storage<Chosen>),
          .early = true},
         parameters);
}

// For the head sizes that have all features.
template <class T, Features kFeatures, class Walk>
void launch_by_head_size(const Queue& queue, int head_size, const typename Walk::Parameters& parameters) {
  if (head_size == 64) return launch_kernel<T, 64, kFeatures, Walk>(queue, parameters);
  if (head_size == 128) return launch_kernel<T, 128, kFeatures, Walk>(queue, parameters);
  launch_kernel<T, 256, kFeatures, Walk>(queue, parameters);
}

}  // namespace seqkern::cuda::hopper::forward
