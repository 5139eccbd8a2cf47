#include "cuda/launch_following.cuh"
#include "cuda/longformer/token_index.h"
#include "cuda/parcels.h"

namespace seqkern::cuda {
namespace {

constexpr int kMarkThreads = 128;
constexpr int kListThreads = 512;

// Which of the two bitmaps hold what the host has sent.
struct Sent {
  bool padding;
  bool special;
};

// A thread to a token.
__global__ void __launch_bounds__(kMarkThreads) mark_kernel(TokenRoles roles, TokenIndex index, Sent sent) {
  ptx::follow_previous_kernel();
  if (blockIdx.x == 0 && threadIdx.x == 0) *index.counter = *index.items_with_few = 0;
  const unsigned blocks_per_item = index.words / (kMarkThreads / kWarpSize);
  const int64_t item = blockIdx.x / blocks_per_item;
  const int token = blockIdx.x % blocks_per_item * kMarkThreads + threadIdx.x;
  const TokenRole role = token < index.length ? roles.role(item, token) : TokenRole::kPadding;
  uint32_t padding = __ballot_sync(kAllLanes, role == TokenRole::kPadding);
  uint32_t special = __ballot_sync(kAllLanes, role != TokenRole::kOrdinary);
  const uint32_t invalid = __ballot_sync(kAllLanes, role == TokenRole::kInvalid);
  if (token % kWarpSize != 0) return;
  const int64_t word = item * index.words + token / kWarpSize;
  if (sent.padding) padding |= index.padding_bits[word];
  if (sent.special) special |= index.special_bits[word];
  index.padding_bits[word] = padding;
  index.special_bits[word] = special | padding;
  index.invalid_bits[word] = invalid;
}

// A block to an item, and a thread to a word.
__global__ void __launch_bounds__(kListThreads) list_kernel(TokenIndex index, int64_t most) {
  __shared__ int warp_totals[kListThreads / kWarpSize];
  ptx::follow_previous_kernel();
  const int64_t item = blockIdx.x;
  const int lane = threadIdx.x % kWarpSize;
  int count = 0;
  bool is_invalid = false;
  for (int first = 0; first < index.words; first += kListThreads) {
    const int word = min(first + static_cast<int>(threadIdx.x), index.words - 1);  // The last is all padding.
    uint32_t globals = index.special(item)[word] & ~index.padding(item)[word];
    is_invalid |= __syncthreads_or(index.invalid_bits[item * index.words + word] != 0);

    int end = __popc(globals);
    for (int distance = 1; distance < kWarpSize; distance *= 2) {
      const int before = __shfl_up_sync(kAllLanes, end, distance);
      if (lane >= distance) end += before;
    }
    if (lane == kWarpSize - 1) warp_totals[threadIdx.x / kWarpSize] = end;
    __syncthreads();
    const int total = lane < kListThreads / kWarpSize ? warp_totals[lane] : 0;
    end += count + __reduce_add_sync(kAllLanes, lane < threadIdx.x / kWarpSize ? total : 0);
    count += __reduce_add_sync(kAllLanes, total);

    int* position = index.position_lists + item * index.length + end - __popc(globals);
    for (; globals != 0; globals &= globals - 1) *position++ = word * kWarpSize + __ffs(globals) - 1;
  }
  if (threadIdx.x != 0) return;
  if (is_invalid || count > most) count = TokenIndex::kInvalid;
  index.counts[item] = count;
  if (count > 0 && count <= TokenIndex::kFewGlobals) atomicAdd(index.items_with_few, 1);
}

// If the view is on the host, removes it and sends the bits of the tokens that are not ordinary by `alone`.
bool send_if_on_host(const Queue& queue, TokenView& view, const TokenRoles& alone, int64_t batch,
                     const TokenIndex& index, uint32_t* bits) {
  if (!view || !view.first_item.on_host) return false;
  const int64_t pairs = index.words / 2;
  send_values(queue, reinterpret_cast<uint64_t*>(bits), batch * pairs, [&](int64_t pair) {
    const int64_t first = pair % pairs * 64;
    uint64_t word = 0;
    for (int64_t token = first; token < lesser(first + 64, index.length); ++token) {
      word |= uint64_t{alone.role(pair / pairs, token) != TokenRole::kOrdinary} << (token - first);
    }
    return word;
  });
  view = {};
  return true;
}

}  // namespace

void build_token_index(const Queue& queue, const TokenRoles& roles, int64_t batch, const TokenIndex& index) {
  TokenRoles on_device = roles;
  const Sent sent{
      send_if_on_host(queue, on_device.mask, {.mask = roles.mask}, batch, index, index.padding_bits),
      send_if_on_host(queue, on_device.is_global, {.is_global = roles.is_global}, batch, index,
                      index.special_bits)};
  launch_following(queue, mark_kernel, {batch * index.words / (kMarkThreads / kWarpSize), kMarkThreads},
                   on_device, index, sent);
  launch_following(queue, list_kernel, {batch, kListThreads}, index, roles.global_q_rows);
}

}  // namespace seqkern::cuda
