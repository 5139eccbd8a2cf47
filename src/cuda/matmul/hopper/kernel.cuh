// Matmul on Hopper. One block per multiprocessor stays for the whole call. One thread of its first warpgroup
// issues the copies, and the other two warpgroups multiply 64 rows each. The two blocks of a cluster need the
// same columns of y, so each fetches half of them for both.
//
// Each multiplying warp has an Epilogue, made from the parameters, its Panels, its first row in a tile and
// its options. It is told begin(tile), during(step, its warpgroup) as products run, write(sums, tile) and
// finish(). The warpgroups should take different steps for their work, so that one always multiplies.
#pragma once

#include "cuda/launch_following.cuh"
#include "cuda/matmul/hopper/panels.cuh"
#include "cuda/matmul/hopper/products.cuh"
#include "cuda/ptx/ring.cuh"

namespace seqkern::cuda::matmul::hopper {

inline constexpr int kGroups = kTileRows / ptx::kWgmmaRows;
inline constexpr int kWarps = kTileRows / kWarpRows;
inline constexpr int kThreads = (1 + kGroups) * ptx::kWarpgroupThreads;

template <int kWidth>
struct Storage {
  struct Stage {
    Boxes<kBoxLines> x[kGroups];
    Boxes<kWidth> y;
  };
  static constexpr int kStages = (192 << 10) / sizeof(Stage);
  using Position = ptx::RingPosition<kStages>;

  Stage stages[kStages];
  Panel panels[kWarps][2];
  ptx::RingBarriers<kStages> ring;
};

template <class Sum, int kWidth>
__device__ __forceinline__ void load_tiles(const Parameters& parameters, Storage<kWidth>& storage) {
  constexpr int kStepTerms = kStepBytes / (std::is_integral_v<Sum> ? 1 : 2);
  const Schedule& schedule = parameters.schedule;
  typename Storage<kWidth>::Position position;
  for_each_tile(parameters, kWidth, [&](const Tile& tile) {
    const MatmulLoops& loops = parameters.product.loops;
    const int x_boxes = lesser(ceil_div(loops.rows.inner.size.value - tile.m, kBoxLines), kGroups);
    const int y_boxes =
        lesser(ceil_div(loops.columns.inner.size.value - tile.n, kBoxLines), kWidth / kBoxLines);
    Coordinates at;
#pragma unroll 1
    for (int step = tile.first_step; step < tile.first_step + tile.steps; ++step, position.advance()) {
      const int term = step % schedule.k_steps * kStepTerms;
      if (term == 0 || step == tile.first_step) at = tile.coordinates(parameters, step / schedule.k_steps);
      auto& stage = storage.stages[position.stage];
      ptx::Mbarrier& full = storage.ring.wait_empty(position);
      full.arrive_expecting(x_boxes * parameters.x.box_bytes + y_boxes * parameters.y.box_bytes);
#pragma unroll
      for (int box = 0; box < kWidth / kBoxLines; ++box) {
        if (box >= y_boxes || (box & (schedule.cluster_size - 1)) != Tile::rank_in_cluster(schedule))
          continue;
        load_box(stage.y.address(0, box * kBoxLines), parameters.y, tile.n + box * kBoxLines, term, at, full,
                 schedule.cluster_size == 2);
      }
#pragma unroll
      for (int group = 0; group < kGroups; ++group) {
        if (group >= x_boxes) continue;
        load_box(stage.x[group].address(), parameters.x, tile.m + group * kBoxLines, term, at, full, false);
      }
    }
  });
}

// Either block may be the one that fills a stage, so a warp tells both that it has read it.
__device__ __forceinline__ void release(const ptx::Mbarrier& empty, int cluster_size) {
  asm volatile(
      "{ .reg .pred p; .reg .b32 remote; setp.lt.s32 p, %1, %2; mapa.shared::cluster.u32 remote, %0, %1;"
      " @p mbarrier.arrive.shared::cluster.b64 _, [remote]; }" ::"r"(empty.address()),
      "r"(threadIdx.x % kWarpSize), "r"(cluster_size)
      : "memory");
}

template <class Sum, int kWidth, class Epilogue>
__device__ __forceinline__ void multiply_tiles(const Parameters& parameters, Storage<kWidth>& storage,
                                               int warp, Epilogue epilogue) {
  const int cluster_size = parameters.schedule.cluster_size;
  typename Storage<kWidth>::Position position;
  for_each_tile(parameters, kWidth, [&](const Tile& tile) {
    Sum sums[kWidth / 2];
    epilogue.begin(tile);
    with_step_product<Sum, Epilogue>(parameters, [&]<class Step>(Step) {
      int previous = 0;
      int step = 0;
      // A loop that might not run would make the compiler copy the sums, and so serialise the products.
#pragma unroll 1
      do {
        const auto& stage = storage.stages[position.stage];
        storage.ring.wait_full(position);
        Step::add(sums, stage.x[warp / 4], stage.y, step > 0);
        ptx::wgmma_wait<1>();
        if (step > 0) release(storage.ring.empty[previous], cluster_size);
        epilogue.during(step, warp / 4);
        previous = position.stage;
        position.advance();
      } while (++step < tile.steps);
      ptx::wgmma_wait<0>();
      if constexpr (std::is_integral_v<Sum>) {
        ptx::pin(reinterpret_cast<uint32_t(&)[kWidth / 2]>(sums));
      } else {
        ptx::pin(sums);
      }
      release(storage.ring.empty[previous], cluster_size);
    });
    epilogue.write(sums, tile);
  });
  epilogue.finish();
}

__device__ __forceinline__ void sync_cluster() {
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

template <class Sum, int kWidth, class Epilogue, class Options>
__global__ void __launch_bounds__(kThreads, 1)
    hopper_kernel(const __grid_constant__ Parameters parameters, const __grid_constant__ Options options) {
  extern __shared__ __align__(1024) unsigned char shared_memory[];
  auto& storage = *reinterpret_cast<Storage<kWidth>*>(shared_memory);
  const int warp = __shfl_sync(kAllLanes, static_cast<int>(threadIdx.x / kWarpSize), 0);
  if (threadIdx.x == 0) {
    storage.ring.init(kWarps * parameters.schedule.cluster_size);
    ptx::fence_barrier_init();
  }
  sync_cluster();
  ptx::follow_previous_kernel();

  // No block leaves while the other may still signal its barriers.
  if (warp < 4) {
    ptx::shrink_registers<40>();
    if (warp == 0 && ptx::elect_one()) load_tiles<Sum>(parameters, storage);
    __syncwarp();
    sync_cluster();
  } else {
    ptx::grow_registers<232>();
    const int own = warp - 4;
    multiply_tiles<Sum>(parameters, storage, own,
                        Epilogue(parameters, Panels(storage.panels[own]), own * kWarpRows, options));
    sync_cluster();
  }
}

template <class Sum, int kWidth, class Epilogue, class Options = NoOptions>
void launch_with(const Queue& queue, const Parameters& parameters, const Options& options = {}) {
  static_assert(sizeof(Storage<kWidth>) <= 227 << 10);
  const int cluster_size = parameters.schedule.cluster_size;
  const int64_t clusters = lesser(parameters.schedule.count, queue.device.multiprocessors / cluster_size);
  launch_following(queue, hopper_kernel<Sum, kWidth, Epilogue, Options>,
                   {clusters * cluster_size, kThreads, sizeof(Storage<kWidth>), cluster_size}, parameters,
                   options);
}

}  // namespace seqkern::cuda::matmul::hopper
