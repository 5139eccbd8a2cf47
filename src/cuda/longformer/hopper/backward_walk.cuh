// The ordinary rows on attention's backward kernel. attention/hopper/backward/band_walk.cuh explains walks.
#pragma once

#include "cuda/attention/hopper/backward/kernel.cuh"
#include "cuda/longformer/hopper/backward.h"
#include "cuda/longformer/hopper/backward_jobs.h"

namespace seqkern::cuda::hopper::backward {

// Gathered keys have no neighbours to share a draw with.
__device__ __forceinline__ uint32_t draw_gathered_dropout(const LongformerArguments& arguments,
                                                          WeightDropout rule, const WarpStep& at) {
  const int lane = threadIdx.x % kWarpSize;
  const int* tokens = arguments.tokens.positions(at.job.index) + at.job.first_key;
  const int keys = uniform(__popc(~at.job.hidden[at.row / 32] >> at.row % 32 & 0xFFFFU));
  uint32_t drawn = 0;
#pragma unroll 1
  for (int i = 0; i < keys; ++i) {
    const int token = tokens[GatheredTile::key_in(at.row + i)];
#pragma unroll
    for (int c = 0; c < 2; ++c) {
      const uint64_t row = arguments.problem.dropout_index(at.job.index, at.head, at.query + 2 * lane + c);
      drawn |= kept_of_one(rule, row, token) << (16 * c + i);
    }
  }
  return drawn;
}

struct LongformerWalk {
  using Arguments = LongformerArguments;

  static constexpr bool kGathers = true;
  static constexpr bool kHasNarrowBands = true;
  static constexpr bool kClearsSums = false;
  static constexpr bool kHasCompanion = true;

  struct Shared {
    int gathered_tiles;

    __device__ __forceinline__ void prepare(const backward::Arguments& arguments) {
      int most = 0;
      for (int item = threadIdx.x; item < arguments.problem.batch; item += kWarpSize)
        most = max(most, LongformerJobs::tiles_needed(own(arguments).tokens, item));
      most = __reduce_max_sync(kAllLanes, most);
      if (threadIdx.x == 0) gathered_tiles = most;
    }
  };

  __device__ __forceinline__ static int working_blocks(const backward::Arguments& arguments) {
    return own(arguments).division.working_blocks(gridDim.x, own(arguments).tokens);
  }

  __device__ __forceinline__ static float validity(const backward::Arguments& arguments,
                                                   const Span& sequence) {
    return cuda::validity(arguments.problem, own(arguments).tokens.is_valid(sequence.index));
  }

  template <class Config>
  __device__ __forceinline__ static int jobs_of_key_head(const backward::Arguments& arguments,
                                                         const Storage<Config>& shared, const Span&) {
    return jobs(arguments, shared.walk).of_each_head();
  }

  template <class Config>
  __device__ __forceinline__ static bool describe(const backward::Arguments& arguments,
                                                  const Storage<Config>& shared, int ticket, Job& job) {
    if (ticket >= jobs(arguments, shared.walk).count()) return false;
    job = jobs(arguments, shared.walk).job(ticket);
    job.validity = validity(arguments, job);
    return true;
  }

  __device__ __forceinline__ static uint32_t draw(const backward::Arguments& arguments, WeightDropout rule,
                                                  const WarpStep& at) {
    return uniform(at.job.is_gathered) ? draw_gathered_dropout(own(arguments), rule, at)
                                       : draw_dropout(arguments.problem, rule, at);
  }

  // Both warpgroups that hold keys call it.
  template <class Config>
  __device__ __forceinline__ static void gather(const backward::Arguments& arguments, const Job& job,
                                                typename Storage<Config>::Keys& keys) {
    const AttentionInputs& inputs = arguments.problem;
    change_keys<Config>([&](int key, int channel, auto /*piece_of*/) {
      const int row = GatheredTile::row_of(key);
      uint4 k{};
      uint4 v{};
      if (!job.hides(row) && channel < inputs.head_dim) {
        const int token = own(arguments).tokens.positions(job.index)[job.first_key + key];
        k = __ldg(static_cast<const uint4*>(inputs.k.at(job.index, job.kv_head, token, channel)));
        v = __ldg(static_cast<const uint4*>(inputs.v.at(job.index, job.kv_head, token, channel)));
      }
      piece_at(keys.k, row, channel) = k;
      piece_at(keys.v, row, channel) = v;
    });
  }

  // The token that gets a row's gradient, or the length for none. Global keys have their own jobs.
  __device__ __forceinline__ static int token_of(const backward::Arguments& arguments, const Job& job,
                                                 int row) {
    const TokenIndex& tokens = own(arguments).tokens;
    if (job.is_gathered) {
      return job.hides(row) ? tokens.length
                            : tokens.positions(job.index)[job.first_key + GatheredTile::key_in(row)];
    }
    const int key = job.first_key + row;
    const bool is_global = job.hides(row) && tokens.is_valid(job.index) &&
                           (tokens.padding(job.index)[key / 32] >> key % 32 & 1) == 0;
    return is_global ? tokens.length : key;
  }

 private:
  __device__ __forceinline__ static const Arguments& own(const backward::Arguments& arguments) {
    return static_cast<const Arguments&>(arguments);
  }

  __device__ __forceinline__ static LongformerJobs jobs(const backward::Arguments& arguments,
                                                        const Shared& shared) {
    return {arguments.jobs, arguments.problem, own(arguments).tokens, shared.gathered_tiles};
  }
};

template <class T>
void launch_longformer(const Queue& queue, const LongformerArguments& arguments) {
  with_one_of<0, kDropout>(arguments.problem.has_dropout ? kDropout : 0, [&](auto listed) {
    constexpr Features kFeatures = decltype(listed)::value;
    if (head_size_of(arguments.problem) == 64)
      return launch_kernel<T, 64, kFeatures, LongformerWalk>(queue, arguments);
    launch_kernel<T, 128, kFeatures, LongformerWalk>(queue, arguments);
  });
}

}  // namespace seqkern::cuda::hopper::backward
