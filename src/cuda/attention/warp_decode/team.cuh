// How the warps that share a tile of queries join their results: first those of a block, in its shared
// memory. Then the blocks of a cluster do, each for some of the rows, or else a kernel that follows.
#pragma once

#include "cuda/attention/mma/rows.cuh"
#include "cuda/attention/mma/splits.cuh"
#include "cuda/attention/warp_decode/shape.cuh"
#include "cuda/ptx/inbox.cuh"

namespace seqkern::cuda::warp_decode {

struct TeamSize {
  int rows;  // The most in a tile.
  int warps;
  int blocks;  // In a cluster: a power of two, or 1 without clusters.

  // Of a cluster's blocks, those of its rows.
  SEQKERN_INLINE int block_slots(int of_rows) const {
    return blocks > 1 ? (of_rows + blocks - 1) & -blocks : 0;
  }
};

template <class Shape>
class Team {
  using Totals = mma::SplitResults::Row;
  static constexpr int kRowPieces = Shape::kChannels / mma::MergedRow::kChannels;

 public:
  static constexpr int kSlotBytes = sizeof(Totals) + Shape::kChannels * sizeof(float);

  // Every thread makes one, early.
  __device__ __forceinline__ Team(const TeamSize& size, ptx::Inbox& inbox, void* warp_slots,
                                  void* block_slots)
      : size_(size), inbox_(inbox), warp_slots_(warp_slots), block_slots_(block_slots) {
    if (size.blocks > 1) inbox_.open();
  }

  // The warp's part of a row.
  __device__ __forceinline__ Totals& totals(int row) const { return of_warps().rows[warp_slot(row)]; }
  __device__ __forceinline__ float* sums(int row) const {
    return of_warps().values + warp_slot(row) * Shape::kChannels;
  }

  __device__ __forceinline__ void finish(const mma::ForwardParameters& parameters,
                                         const mma::MergedViews& views, const mma::Job& job,
                                         const Span& sequence, const mma::GroupedQueries& rows) const {
    const auto& [problem, score_rule, blocks, splits, pages] = parameters;
    const int rank = blockIdx.x & (size_.blocks - 1);
    const int channel = threadIdx.x % kRowPieces * mma::MergedRow::kChannels;
    const int first_row = threadIdx.x / kRowPieces;
    const int pass_rows = blockDim.x / kRowPieces;
    const bool is_cluster = size_.blocks > 1;
    const auto block_slot = [&](int row) { return row & -size_.blocks; };
    if (is_cluster) inbox_.expect(size_.block_slots(rows.count - rank) * kSlotBytes);
    __syncthreads();

    if (job.splits > 1) {
      for (int row = first_row; row < rows.count; row += pass_rows) {
        const mma::MergedRow merged(of_warps(), row * size_.warps, size_.warps, channel, 1, score_rule);
        if (is_cluster) {
          const int owner = row & (size_.blocks - 1);
          const int slot = block_slot(row) + rank;
          inbox_.send(owner, of_blocks().values + slot * Shape::kChannels + channel, merged.sums());
          if (channel == 0) inbox_.send(owner, of_blocks().rows + slot, merged.totals());
        } else if (channel < splits.width) {
          const uint32_t slot = rows.first_slot(job, sequence, problem) + row * job.splits + job.split;
          *reinterpret_cast<float4*>(splits.values + slot * splits.width + channel) = merged.sums();
          if (channel == 0) splits.rows[slot] = merged.totals();
        }
      }
      if (!is_cluster) return;
    }

    for (int row = first_row * size_.blocks + rank; row < rows.count; row += pass_rows * size_.blocks) {
      const float sink = sink_of(problem, sequence.index, rows.head(row));
      if (is_cluster) inbox_.await();
      const mma::MergedRow merged(is_cluster ? of_blocks() : of_warps(),
                                  is_cluster ? block_slot(row) : row * size_.warps,
                                  is_cluster ? size_.blocks : size_.warps, channel, 1, score_rule, sink);
      merged.write(views, rows.origin, rows.head(row), rows.query(row), problem.value_dim);
    }
  }

 private:
  __device__ __forceinline__ static mma::SplitResults slots(void* memory, int count) {
    auto* totals = static_cast<Totals*>(memory);
    return {0, Shape::kChannels, totals, reinterpret_cast<float*>(totals + count)};
  }

  __device__ __forceinline__ mma::SplitResults of_blocks() const {
    return slots(block_slots_, size_.block_slots(size_.rows));
  }
  __device__ __forceinline__ mma::SplitResults of_warps() const {
    return slots(warp_slots_, size_.rows * size_.warps);
  }

  __device__ __forceinline__ int warp_slot(int row) const {
    return row * size_.warps + threadIdx.x / kWarpSize;
  }

  const TeamSize& size_;
  ptx::Inbox& inbox_;
  void* warp_slots_;
  void* block_slots_;
};

}  // namespace seqkern::cuda::warp_decode
