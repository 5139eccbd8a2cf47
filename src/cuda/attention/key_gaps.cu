#include "cuda/attention/key_gaps.h"

#include "backend/workspace.h"
#include "cuda/attention/pieces.h"
#include "cuda/attention/wild_rows.cuh"
#include "cuda/launch_following.cuh"

namespace seqkern::cuda {
namespace {

constexpr int kThreads = 128;

// So few queries are bound by reading the keys, and gain from every key that they need not read. More would
// lose by clearing tiles that do no harm.
constexpr int64_t kFewRows = 32;

__device__ bool is_spoiled(const AttentionInputs& inputs, bool in_pieces, int item, int kv_head, int key) {
  const Range queries = inputs.pattern(item).queries_of_any({key, key + 1}, inputs.q_len);
  if (queries.empty()) return false;
  if (inputs.group_size() * inputs.q_len > kFewRows) {
    // Usual masks show a key to the first query, the last, or the one at its own place, if to any.
    const auto shows = [&](int64_t query) {
      return mask_shows(inputs.mask, inputs.mask.offset(item, kv_head * inputs.group_size(), query, key));
    };
    const int64_t own = clamped(key + inputs.q_len - inputs.k_len, queries.begin, queries.end - 1);
    if (shows(queries.begin) | shows(queries.end - 1) | shows(own)) return false;
    const KeyPlace place = inputs.store.place(item, item, key);
    if (place.exists() &&
        !(is_wild(inputs.k, inputs.k.at(place.origin, kv_head, place.token), inputs.head_dim, in_pieces) |
          is_wild(inputs.v, inputs.v.at(place.origin, kv_head, place.token), inputs.value_dim, in_pieces)))
      return false;
  }
  return !mask_shows_key(inputs, item, kv_head, queries, key);
}

// A warp makes a word.
__global__ void __launch_bounds__(kThreads)
    spoiled_keys_kernel(const __grid_constant__ AttentionInputs inputs, bool in_pieces, int64_t count,
                        uint32_t* words) {
  ptx::follow_previous_kernel();
  const int64_t word = (int64_t{blockIdx.x} * kThreads + threadIdx.x) / kWarpSize;
  if (word >= count) return;
  const auto matrix = static_cast<unsigned>(word / spoiled_words(inputs));
  const auto kv_heads = static_cast<unsigned>(inputs.kv_heads);
  const int key = (word - int64_t{matrix} * spoiled_words(inputs)) * kWarpSize + threadIdx.x % kWarpSize;
  const uint32_t bits =
      __ballot_sync(kAllLanes, is_spoiled(inputs, in_pieces, matrix / kv_heads, matrix % kv_heads, key));
  if (threadIdx.x % kWarpSize == 0) words[word] = bits;
}

int64_t word_count(const AttentionInputs& inputs) {
  return inputs.mask ? inputs.batch * inputs.kv_heads * spoiled_words(inputs) : 0;
}

}  // namespace

size_t spoiled_keys_size(const AttentionInputs& inputs) {
  WorkspaceCarver carver;
  carver.take<uint32_t>(word_count(inputs));
  return carver.size();
}

void find_spoiled_keys(const Queue& queue, AttentionInputs& inputs, std::byte* workspace) {
  if (!inputs.mask) return;
  auto* words = reinterpret_cast<uint32_t*>(workspace);
  const bool in_pieces =
      has_whole_pieces(inputs.k, inputs.head_dim) && has_whole_pieces(inputs.v, inputs.value_dim);
  launch_following(queue, spoiled_keys_kernel, {ceil_div(word_count(inputs), kThreads / kWarpSize), kThreads},
                   inputs, in_pieces, word_count(inputs), words);
  inputs.spoiled_keys = words;
}

}  // namespace seqkern::cuda
