// The kernel that ranks a call's sequences and lists their works. It is one block, since it must be quick to
// start and there is little to do.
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

template <int kThreads>
class Lister {
 public:
  struct Shared {
    uint64_t warp_sums[kWarpSize];
    Listing listings[kThreads];
    unsigned ranks[kCostClasses];
    int good_starts;
  };

  __device__ __forceinline__ Lister(const AttentionInputs& inputs, StoredSpan* sequences, Shared& shared)
      : inputs_(inputs), sequences_(sequences), shared_(shared), count_(inputs.sequences()) {}

  // A counting sort by the logarithm of the cost. Within a class any order will do.
  __device__ __forceinline__ void rank() {
    StoredSpan* unranked = sequences_ + count_;
    StoredSpan own_first{};
    // Starts on the device are unchecked. If any is bad, a second round keeps the sequences apart.
    int good_starts = inputs_.batch + 1;
#pragma unroll 1
    for (bool is_last = false;; is_last = true) {
      if (threadIdx.x < kCostClasses) shared_.ranks[threadIdx.x] = 0;
      __syncthreads();
      bool are_valid = true;
#pragma unroll 1
      for (int index = threadIdx.x; index < count_; index += kThreads) {
        const Span sequence = resolve(index, good_starts);
        are_valid &= sequence.valid;
        if (index < kThreads) {
          own_first = StoredSpan::of(sequence);
        } else {
          unranked[index] = StoredSpan::of(sequence);
        }
        take_rank(sequence);
      }
      if (__syncthreads_and(are_valid) || is_last) break;
      good_starts = count_good_starts();
    }
    uint64_t all;
    const uint64_t before = sum_before(threadIdx.x < kCostClasses ? shared_.ranks[threadIdx.x] : 0, all);
    if (threadIdx.x < kCostClasses) shared_.ranks[threadIdx.x] = before;
    __syncthreads();
#pragma unroll 1
    for (int index = threadIdx.x; index < count_; index += kThreads) {
      const StoredSpan sequence = index < kThreads ? own_first : unranked[index];
      sequences_[take_rank(sequence.span())] = sequence;
    }
    __syncthreads();
  }

  __device__ __forceinline__ void list(const Cut& cut, Listing* list, uint32_t capacity) {
    const float split_keys = cut.splits > 1 && !inputs_.batch_invariant ? split_length(cut) : INFINITY;
    uint64_t done = 0;  // Places, and in the upper half slots.
#pragma unroll 1
    for (int first = 0; first < count_; first += kThreads) {
      const int rank = first + threadIdx.x;
      const Span sequence = sequences_[min(rank, count_ - 1)].span();
      const uint32_t tiles = rank < count_ ? tiles_of(sequence, cut) : 0;
      const uint32_t splits = cut.splits > 1 && inputs_.batch_invariant
                                  ? Cut::own_splits(seen_keys(sequence), sequence.q_len)
                                  : shared_splits(seen_keys(sequence), split_keys);
      const uint64_t slots = splits > 1 && tiles > 0 ? sequence.q_len * splits : 0;
      uint64_t all;
      const uint64_t before = done + sum_before(slots << 32 | tiles * splits, all);
      shared_.listings[threadIdx.x] = {rank, static_cast<uint32_t>(before), tiles, splits,
                                       static_cast<uint32_t>(before >> 32)};
      __syncthreads();
#pragma unroll 1
      for (uint32_t place = done + threadIdx.x; place < static_cast<uint32_t>(done + all); place += kThreads)
        list[place] = listing_at(place);
      done += all;
    }
#pragma unroll 1
    for (uint32_t place = done + threadIdx.x; place < capacity; place += kThreads) list[place] = {.rank = -1};
  }

 private:
  __device__ __forceinline__ int count_good_starts() {
    if (threadIdx.x == 0) shared_.good_starts = inputs_.batch + 1;
    __syncthreads();
#pragma unroll 1
    for (int index = threadIdx.x; index <= inputs_.batch; index += kThreads) {
      const auto is_bad = [&](const VectorView& starts, int64_t tokens) {
        if (!starts) return false;
        const int64_t start = starts.integer(index);
        return start < (index > 0 ? starts.integer(index - 1) : 0) || start > tokens;
      };
      if (is_bad(inputs_.packing.q_starts, inputs_.q_len) || is_bad(inputs_.packing.kv_starts, inputs_.k_len))
        atomicMin(&shared_.good_starts, index);
    }
    __syncthreads();
    return shared_.good_starts;
  }

  // All tokens after the last good start count as the margin at the end, which is then not valid.
  __device__ __forceinline__ Span resolve(int index, int good_starts) const {
    if (!inputs_.packing) return Span::of_item(inputs_, index);
    const int good = max(good_starts - 1, 0);
    if (index > good + 1) return {};
    Span sequence =
        Span::of(inputs_.packing.sequence(index, good, inputs_.visibility, inputs_.q_len, inputs_.k_len));
    if (index == good && good < inputs_.batch) sequence.valid = false;
    if (index > good) sequence.index = -1;
    return sequence;
  }

  // The lanes that have the same class share one addition.
  __device__ __forceinline__ int take_rank(const Span& sequence) {
    const int own_class = cost_class(sequence);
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
    for (int rank = threadIdx.x; rank < count_; rank += kThreads)
      own += uint64_t{tiles_of(sequences_[rank].span(), cut)} * seen_keys(sequences_[rank].span());
    uint64_t all;
    sum_before(own, all);
    return keys_per_split(static_cast<float>(all), cut.splits, cut.fewest_keys);
  }

  __device__ __forceinline__ uint64_t sum_before(uint64_t own, uint64_t& all) {
    const int warp = threadIdx.x / kWarpSize;
    const uint64_t in_warp = running_sum(own);
    __syncthreads();
    if (threadIdx.x % kWarpSize == kWarpSize - 1) shared_.warp_sums[warp] = in_warp;
    __syncthreads();
    const int lane = threadIdx.x % kWarpSize;
    const uint64_t of_warps = running_sum(lane < kThreads / kWarpSize ? shared_.warp_sums[lane] : 0);
    all = __shfl_sync(kAllLanes, of_warps, kWarpSize - 1);
    return __shfl_sync(kAllLanes, of_warps, warp) - shared_.warp_sums[warp] + in_warp - own;
  }

  // The last that starts at or before the place.
  __device__ __forceinline__ Listing listing_at(uint32_t place) const {
    int found = 0;
#pragma unroll
    for (int step = kThreads / 2; step > 0; step /= 2)
      found += shared_.listings[found + step].first_place <= place ? step : 0;
    return shared_.listings[found];
  }

  const AttentionInputs& inputs_;
  StoredSpan* sequences_;
  Shared& shared_;
  int count_;
};

template <int kThreads>
__global__ void __launch_bounds__(kThreads, 1)
    listing_kernel(const __grid_constant__ AttentionInputs inputs,
                   const __grid_constant__ Scheduler::Lists lists, unsigned* counter) {
  __shared__ typename Lister<kThreads>::Shared shared;
  ptx::follow_previous_kernel();
  if (counter && threadIdx.x == 0) *counter = 0;
  Lister<kThreads> lister(inputs, lists.sequences, shared);
  lister.rank();
#pragma unroll 1
  for (int number = 0; number < lists.count; ++number)
    lister.list(lists.cuts[number], lists.lists[number], lists.capacities[number]);
}

}  // namespace

void Scheduler::launch(const Queue& queue, unsigned* counter) const {
  if (!is_listed_) return;
  constexpr int kFew = 256;
  constexpr int kMany = 1024;
  const bool has_few = inputs_.sequences() <= kFew;
  launch_following(queue, has_few ? listing_kernel<kFew> : listing_kernel<kMany>, {1, has_few ? kFew : kMany},
                   inputs_, lists_, counter);
}

}  // namespace seqkern::cuda
