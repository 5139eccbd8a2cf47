// Attention's forward on Hopper. One block per multiprocessor stays for the whole call. Its first warpgroup
// only issues copies, and hands most of its registers to the others.
#pragma once

#include "cuda/attention/hopper/forward/attender.cuh"
#include "cuda/attention/hopper/forward/loader.cuh"
#include "cuda/attention/hopper/forward/longformer_loader.cuh"
#include "cuda/ptx/dependent_launch.cuh"

namespace seqkern::cuda::hopper::forward {

template <class Config>
inline constexpr int kForwardThreads = (1 + Config::kGroups) * ptx::kWarpgroupThreads;

template <class Config>
__global__ void __launch_bounds__(kForwardThreads<Config>, 1)
    forward_kernel(const __grid_constant__ Parameters parameters) {
  extern __shared__ __align__(1024) unsigned char shared_memory[];
  auto& storage = *reinterpret_cast<Storage<Config>*>(shared_memory);
  const int warp = __shfl_sync(kAllLanes, static_cast<int>(threadIdx.x / kWarpSize), 0);

  if (warp == 0 && ptx::elect_one()) {
    ptx::prefetch_map(parameters.k);
    ptx::prefetch_map(parameters.q);
    ptx::prefetch_map(parameters.v);
    storage.init_barriers(parameters);
  }
  if constexpr (Config::kChannelScale) {
    if (warp == 1) storage.channel_scales.load(parameters.problem);
  }
  if constexpr (Config::kCountsByOnes) {
    if (warp == 2) storage.fill_ones();
  }
  int blocks = gridDim.x;
  if constexpr (Config::kLongformer) {
    // The companion reads the index and the inputs without waiting, so it must not start before this wait.
    ptx::follow_previous_kernel();
    blocks = parameters.division.working_blocks(blocks, parameters.tokens);
    if (blockIdx.x >= blocks) return;
  }
  __syncthreads();

  if (warp < 4) {
    ptx::shrink_registers<Config::kGroups == 2 ? 40 : 32>();
    if constexpr (Config::kLongformer) {
      if (warp == 0) {
        load_longformer_tiles(parameters, storage, storage.keys, storage.key_ring, /*are_keys=*/true);
      } else if (warp == 1) {
        load_longformer_tiles(parameters, storage, storage.values, storage.value_ring, /*are_keys=*/false);
      } else if (warp == kLongformerLoaders) {
        Dispatcher<Config>(parameters, storage, blocks).run();
      }
    } else if (warp == 0) {
      Loader<Config>(parameters, storage).run();
    } else if constexpr (Config::kMayMask) {
      if (parameters.stages_mask && warp <= Config::kGroups) load_masks(parameters, storage, warp - 1);
    }
  } else {
    ptx::grow_registers<Config::kGroups == 2 ? 232 : 160>();
    Attender<Config>(parameters, storage, warp / 4 - 1).run();
  }
}

template <class Config>
void launch_variant(const Queue& queue, const Parameters& parameters) {
  static_assert(sizeof(Storage<Config>) <= 227 << 10);
  launch(queue, forward_kernel<Config>,
         {.blocks = parameters.schedule.blocks,
          .threads = kForwardThreads<Config>,
          .shared_memory = sizeof(Storage<Config>),
          .early = Config::kLongformer},
         parameters);
}

// Counting costs the general variants so little that they are compiled only once.
template <class T, int kHeadSize, Variant kVariant>
void launch_exact_or_not(const Queue& queue, const Parameters& parameters) {
  if (parameters.wants_exact_out)
    return launch_variant<Config<T, kHeadSize, kVariant, true>>(queue, parameters);
  launch_variant<Config<T, kHeadSize, kVariant, is_general(kVariant)>>(queue, parameters);
}

template <class T, int kHeadSize, Variant... kVariants>
void launch_one_of(const Queue& queue, Variant variant, const Parameters& parameters) {
  ((variant == kVariants ? launch_exact_or_not<T, kHeadSize, kVariants>(queue, parameters) : void()), ...);
}

template <DType kDType, int kHeadSize>
void launch_forward(const Queue& queue, Variant variant, const Parameters& parameters) {
  using T = std::conditional_t<kDType == DType::kF16, Float16, BFloat16>;
  using enum Variant;
  launch_one_of<T, kHeadSize, kPlain>(queue, variant, parameters);
  if constexpr (kHeadSize == 64) launch_one_of<T, kHeadSize, kSmallPlain>(queue, variant, parameters);
  if constexpr (has_all_variants(kHeadSize)) {
    launch_one_of<T, kHeadSize, kCap, kMask, kCapAndMask, kGeneral, kChannelScale, kLongformer,
                  kGeneralLongformer>(queue, variant, parameters);
  }
}

}  // namespace seqkern::cuda::hopper::forward
