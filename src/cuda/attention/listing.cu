// The kernel that ranks a call's sequences and lists their works. It is one block, since it must be quick to
// start and there is little to do.
#include <algorithm>

#include "cuda/attention/scheduler.h"
#include "cuda/attention/split_rule.h"
#include "cuda/launch_following.cuh"

namespace seqkern::cuda {
namespace {

constexpr int kCostClasses = 64;

// Over the lanes of a warp, up to and including the caller's.
__device__ __noinline__ uint64_t running_sum(uint64_t value) {
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    const uint64_t before = __shfl_up_sync(kAllLanes, value, distance);
    if (threadIdx.x % kWarpSize >= distance) value += before;
  }
  return value;
}

// A team of kThreads consecutive threads.
template <int kThreads>
class Lister {
 public:
  struct Shared {
    uint64_t warp_sums[kWarpSize];
    Listing listings[kThreads];
    unsigned ranks[kThreads];
    int good_starts;
  };

  __device__ __forceinline__ Lister(const AttentionInputs& inputs, StoredSpan* sequences, Shared& shared)
      : inputs_(inputs), sequences_(sequences), shared_(shared), count_(inputs.sequences()) {}

  // A counting sort by the logarithm of the cost. Within a class the sequences roughly keep their order, so
  // that a backward finds in L2 what its forward wrote last.
  __device__ __forceinline__ void rank() {
    StoredSpan* unranked = sequences_ + count_;
    StoredSpan own_first{};
    // Starts on the device are unchecked. If any is bad, a second round keeps the sequences apart.
    int good_starts = inputs_.batch + 1;
#pragma unroll 1
    for (bool is_last = false;; is_last = true) {
      shared_.ranks[thread_] = 0;
      sync();
      bool are_valid = true;
#pragma unroll 1
      for (int index = thread_; index < count_; index += kThreads) {
        const Span sequence = resolve(index, good_starts);
        are_valid &= sequence.valid;
        if (index < kThreads) {
          own_first = StoredSpan::of(sequence);
        } else {
          unranked[index] = StoredSpan::of(sequence);
        }
        take_rank(sequence, index);
      }
      if (sync(are_valid) || is_last) break;
      good_starts = count_good_starts();
    }
    uint64_t all;
    const uint64_t before = sum_before(shared_.ranks[thread_], all);
    shared_.ranks[thread_] = before;
    sync();
#pragma unroll 1
    for (int index = thread_; index < count_; index += kThreads) {
      const StoredSpan sequence = index < kThreads ? own_first : unranked[index];
      sequences_[take_rank(sequence.span(), index)] = sequence;
    }
  }

  __device__ __forceinline__ void list(const Cut& cut, Listing* list, uint32_t capacity) {
    const float split_keys = cut.splits > 1 && !inputs_.batch_invariant ? split_length(cut) : INFINITY;
    uint64_t done = 0;  // Places, and in the upper half slots.
#pragma unroll 1
    for (int first = 0; first < count_; first += kThreads) {
      const int rank = first + thread_;
      const Span sequence = sequences_[min(rank, count_ - 1)].span();
      const uint32_t tiles = rank < count_ ? tiles_of(sequence, cut) : 0;
      const uint32_t splits = cut.splits <= 1           ? 1
                              : inputs_.batch_invariant ? Cut::own_splits(seen_keys(sequence), sequence.q_len)
                                                        : shared_splits(seen_keys(sequence), split_keys);
      const uint64_t slots = splits > 1 && tiles > 0 ? sequence.q_len * splits : 0;
      uint64_t all;
      const uint64_t before = done + sum_before(slots << 32 | tiles * splits, all);
      shared_.listings[thread_] = {rank, static_cast<uint32_t>(before), tiles, splits,
                                   static_cast<uint32_t>(before >> 32)};
      sync();
      fill(list, done, done + all);
      done += all;
    }
#pragma unroll 1
    for (uint32_t half = 2 * static_cast<uint32_t>(done) + thread_; half < 2 * capacity; half += kThreads)
      reinterpret_cast<int4*>(list)[half] = {-1, -1, -1, -1};
  }

 private:
  // Waits for the team, and tells whether all of it agrees.
  __device__ __forceinline__ static bool sync(bool agrees = true) {
    uint32_t all;
    asm volatile(
        "{ .reg .pred p; setp.ne.u32 p, %1, 0; barrier.red.and.pred p, %2, %3, p; selp.u32 %0, 1, 0, p; }"
        : "=r"(all)
        : "r"(uint32_t{agrees}), "r"(1 + threadIdx.x / kThreads), "n"(kThreads)
        : "memory");
    return all != 0;
  }

  __device__ __forceinline__ int count_good_starts() {
    if (thread_ == 0) shared_.good_starts = inputs_.batch + 1;
    sync();
#pragma unroll 1
    for (int index = thread_; index <= inputs_.batch; index += kThreads) {
      const auto is_bad = [&](const VectorView& starts, int64_t tokens) {
        if (!starts) return false;
        const int64_t start = starts.integer(index);
        return start < (index > 0 ? starts.integer(index - 1) : 0) || start > tokens;
      };
      if (is_bad(inputs_.packing.q_starts, inputs_.q_len) || is_bad(inputs_.packing.kv_starts, inputs_.k_len))
        atomicMin(&shared_.good_starts, index);
    }
    sync();
    return shared_.good_starts;
  }

  // All tokens after the last good start count as the margin at the end, which is then not valid.
  __device__ __forceinline__ Span resolve(int index, int good_starts) const {
    if (!inputs_.packing) return Span::of_item(inputs_, index);
    const int good = max(good_starts - 1, 0);
    if (index > good + 1) return {};
    const auto span_of = [&](const Packing& packing, const KeyVisibility& visibility) {
      return Span::of(packing.sequence(index, good, visibility, inputs_.q_len, inputs_.k_len));
    };
    // Where the compiler knows the types, the loads are under way at once, and the code is a tenth as long.
    Packing packing = inputs_.packing;
    KeyVisibility visibility = inputs_.visibility;
    const bool is_usual = packing.q_starts.dtype == DType::kI32 && packing.kv_starts &&
                          packing.kv_starts.dtype == DType::kI32 && !visibility.kv_lengths &&
                          !visibility.q_offsets;
    packing.q_starts.dtype = packing.kv_starts.dtype = DType::kI32;
    visibility.kv_lengths = visibility.q_offsets = {};
    Span sequence = __builtin_expect(is_usual, true) ? span_of(packing, visibility)
                                                     : span_of(inputs_.packing, inputs_.visibility);
    if (index == good && good < inputs_.batch) sequence.valid = false;
    if (index > good) sequence.index = -1;
    return sequence;
  }

  // The lanes that have the same class share one addition.
  __device__ __forceinline__ int take_rank(const Span& sequence, int index) {
    constexpr int kParts = kThreads / kCostClasses;
    const int own_class =
        cost_class(sequence) * kParts + min(static_cast<int>(__fdividef(index, count_) * kParts), kParts - 1);
    const unsigned alike = __match_any_sync(__activemask(), own_class);
    const int earlier = __popc(alike & ((1U << threadIdx.x % kWarpSize) - 1));
    const unsigned first = earlier == 0 ? atomicAdd(&shared_.ranks[own_class], __popc(alike)) : 0;
    return __shfl_sync(alike, first, __ffs(alike) - 1) + earlier;
  }

  __device__ __forceinline__ static int cost_class(const Span& sequence) {
    return min(__clzll(int64_t{sequence.q_len} * seen_keys(sequence)), kCostClasses - 1);
  }

  __device__ __forceinline__ uint32_t tiles_of(const Span& sequence, const Cut& cut) const {
    const uint32_t rows = cut.side == Side::kKeys ? max(sequence.k_len, 1) : sequence.q_len * cut.token_rows;
    const bool is_served = inputs_.packing.served.contains({sequence.q_len, sequence.q_len + 1});
    return is_served ? (rows + cut.tile_rows - 1) / cut.tile_rows : 0;
  }

  __device__ __forceinline__ float split_length(const Cut& cut) {
    uint64_t own = 0;
#pragma unroll 1
    for (int rank = thread_; rank < count_; rank += kThreads)
      own += uint64_t{tiles_of(sequences_[rank].span(), cut)} * seen_keys(sequences_[rank].span());
    uint64_t all;
    sum_before(own, all);
    return keys_per_split(static_cast<float>(all), cut.splits, cut.fewest_keys);
  }

  __device__ __forceinline__ uint64_t sum_before(uint64_t own, uint64_t& all) {
    const int warp = thread_ / kWarpSize;
    const uint64_t in_warp = running_sum(own);
    sync();
    if (threadIdx.x % kWarpSize == kWarpSize - 1) shared_.warp_sums[warp] = in_warp;
    sync();
    const int lane = threadIdx.x % kWarpSize;
    const uint64_t of_warps = running_sum(lane < kThreads / kWarpSize ? shared_.warp_sums[lane] : 0);
    all = __shfl_sync(kAllLanes, of_warps, kWarpSize - 1);
    return __shfl_sync(kAllLanes, of_warps, warp) - shared_.warp_sums[warp] + in_warp - own;
  }

  // Two lanes write a listing. A store of half a sector would take many times as long.
  __device__ __forceinline__ void fill(Listing* list, uint32_t begin, uint32_t end) const {
    static_assert(sizeof(Listing) == 2 * sizeof(int4));
    const uint32_t lane = threadIdx.x % kWarpSize;
#pragma unroll 1
    for (uint32_t first = begin + thread_ - lane; first < end; first += kThreads) {
      const int found = index_at(first + lane);
#pragma unroll
      for (int pass = 0; pass < 2; ++pass) {
        const uint32_t from = (pass * kWarpSize + lane) / 2;
        const Listing& listing = shared_.listings[__shfl_sync(kAllLanes, found, from)];
        if (first + from < end)
          __stwb(reinterpret_cast<int4*>(list + first + from) + lane % 2,
                 reinterpret_cast<const int4*>(&listing)[lane % 2]);
      }
    }
  }

  // Of the last listing that starts at or before the place.
  __device__ __forceinline__ int index_at(uint32_t place) const {
    int found = 0;
#pragma unroll
    for (int step = kThreads / 2; step > 0; step /= 2)
      found += shared_.listings[found + step].first_place <= place ? step : 0;
    return found;
  }

  const AttentionInputs& inputs_;
  StoredSpan* sequences_;
  Shared& shared_;
  int count_;
  unsigned thread_ = threadIdx.x % kThreads;
};

// For the usual type. It need not wait for the kernel before.
__device__ __forceinline__ void prefetch(const VectorView& starts, int64_t last) {
  if (starts && starts.dtype == DType::kI32 && threadIdx.x <= last)
    asm volatile("prefetch.global.L2 [%0];" ::"l"(static_cast<const int32_t*>(starts.data) +
                                                  threadIdx.x * starts.stride));
}

// Each team makes some of the lists.
template <int kThreads, int kMostTeams>
__global__ void __launch_bounds__(kThreads* kMostTeams, 1)
    listing_kernel(const __grid_constant__ AttentionInputs inputs,
                   const __grid_constant__ Scheduler::Lists lists, unsigned* counter) {
  __shared__ typename Lister<kThreads>::Shared shared[kMostTeams];
  prefetch(inputs.packing.q_starts, inputs.batch);
  prefetch(inputs.packing.kv_starts, inputs.batch);
  ptx::follow_previous_kernel();
  if (counter && threadIdx.x == 0) *counter = 0;
  const int team = threadIdx.x / kThreads;
  Lister<kThreads> lister(inputs, lists.sequences, shared[team]);
  if (team == 0) lister.rank();
  __syncthreads();
#pragma unroll 1
  for (int number = team; number < lists.count; number += kMostTeams)
    lister.list(lists.cuts[number], lists.lists[number], lists.capacities[number]);
}

// The next kernel can start early after this, but not after a memset.
__global__ void clearing_kernel(unsigned* counter) {
  ptx::follow_previous_kernel();
  *counter = 0;
}

}  // namespace

void Scheduler::launch(const Queue& queue, unsigned* counter) const {
  constexpr int kFew = 256;
  constexpr int kMany = 1024;
  if (!is_listed_) {
    if (counter) launch_following(queue, clearing_kernel, {1, 1}, counter);
  } else if (inputs_.sequences() <= kFew) {
    launch_following(queue, listing_kernel<kFew, kMostCuts>, {1, kFew * std::max(lists_.count, 1)}, inputs_,
                     lists_, counter);
  } else {
    launch_following(queue, listing_kernel<kMany, 1>, {1, kMany}, inputs_, lists_, counter);
  }
}

}  // namespace seqkern::cuda
