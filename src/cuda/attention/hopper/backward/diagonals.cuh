// A step's share of a distance bias's gradient: the sums of its dS along the diagonals.
#pragma once

#include "cuda/attention/hopper/backward/storage.cuh"
#include "cuda/pairs.cuh"
#include "cuda/ptx/mma.cuh"

namespace seqkern::cuda::hopper::backward {

// Four warps call it, and each takes a quarter of the diagonals. `sums` is the place of the first score's.
//
// The tile has blocks of 8 keys by 8 queries. A product with ones adds up a diagonal of blocks. Eight
// diagonals of scores then lie in the lower half of one such sum and the upper half of the next.
template <class Config>
__device__ __forceinline__ void add_diagonals(const Storage<Config>& shared, int stage, int warp,
                                              float* sums) {
  using T = typename Config::T;
  constexpr int kKeyBlocks = Config::kJobKeys / 8;
  constexpr int kQueryBlocks = kStepQueries / 8;
  constexpr int kOwn = (kKeyBlocks + kQueryBlocks) / kWarpgroupWarps;
  const int lane = thread_in_branch() % kWarpSize;
  const int row = lane / 4;
  const int column = lane % 4 * 2;
  const int first = warp * kOwn - kQueryBlocks;
  const uint32_t identity = pack<T>(row == column, row == column + 1);

  float2 of_blocks[kOwn + 1];
#pragma unroll
  for (int own = 0; own <= kOwn; ++own) {
    float halves[4] = {};
#pragma unroll
    for (int query_block = lane / 8, pass = 0; pass < kQueryBlocks / 4; ++pass, query_block += 4) {
      const uint32_t key_block = first + own + query_block;
      uint32_t blocks[4];
      ptx::load_matrices(blocks, key_block < kKeyBlocks ? shared.dscores[stage].address(
                                                              8 * key_block + lane % 8, 8 * query_block)
                                                        : ptx::shared_address(shared.zeros));
      ptx::mma<T>(halves, blocks, identity, identity);
    }
    of_blocks[own] = {halves[0] + halves[2], halves[1] + halves[3]};
  }

#pragma unroll
  for (int own = 0; own < kOwn; ++own) {
    const float left = row >= column ? of_blocks[own].x : of_blocks[own + 1].x;
    const float right = row > column ? of_blocks[own].y : of_blocks[own + 1].y;
    const float sum = __shfl_sync(kAllLanes, left, lane + 4 * column) +
                      __shfl_sync(kAllLanes, right, lane + 4 * column + 4);
    const float diagonal = sum_over_lanes(sum, 4);
    if (column == 0) atomicAdd(sums + 8 * (first + own) + row, diagonal);
  }
}

}  // namespace seqkern::cuda::hopper::backward
