#include "cuda/attention/key_gaps.h"

#include <optional>

#include "cuda/attention/bias_line.cuh"
#include "cuda/attention/mask_tiles.h"
#include "cuda/attention/pieces.h"
#include "cuda/attention/scheduler.h"
#include "cuda/attention/wild_rows.cuh"
#include "cuda/launch_following.cuh"

namespace seqkern::cuda {
namespace {

struct Search {
  AttentionInputs inputs;
  MaskTiles tiles;
  Schedule schedule;  // A work is a run of keys.
  int heads;          // Of a group, that may differ in what they see.
  bool in_pieces;
};

// One thread's key.
class Key {
 public:
  __device__ __forceinline__ Key(const Search& search, const Span& span, int kv_head, int key)
      : search_(search),
        inputs_(search.inputs),
        sequence_{span.pattern(), span.index, span.q_origin, span.k_origin, span.q_len, span.k_len, 0},
        kv_head_(kv_head),
        first_head_(kv_head * (static_cast<int>(inputs_.q_heads) / static_cast<int>(inputs_.kv_heads))),
        key_(key),
        queries_(queries_of(key)) {
    sequence_.first_position = first_position(inputs_, span);
  }

  // A whole warp calls it.
  __device__ __forceinline__ bool is_spoiled() const {
    if (has_exact_gaps(inputs_)) return !is_seen();
    const TileKind kind = search_.tiles ? kind_of_column() : kMixedTile;
    if (queries_.empty() || (kind == kWholeTile && !inputs_.distance_bias)) return false;
    if (kind == kHiddenTile) return true;
    // Usual masks show a key to the first query, the last, or the one at its own place, if to any.
    const int64_t own = clamped(key_ + sequence_.q_len - sequence_.k_len, queries_.begin, queries_.end - 1);
    if (shows(first_head_, own) ||
        (shows(first_head_, queries_.begin) | shows(first_head_, queries_.end - 1)))
      return false;
    return holds_wild_numbers() && !is_seen();
  }

 private:
  __device__ __forceinline__ Range queries_of(int64_t key) const {
    return sequence_.queries_of_any({key, key + 1}, sequence_.q_len);
  }

  __device__ __forceinline__ bool shows(int head, int64_t query) const {
    return modifiers_show(inputs_, sequence_, head, query, key_);
  }

  // Whole if one tile of the mask shows all the warp's keys, and hidden if no tile shows any.
  __device__ __forceinline__ TileKind kind_of_column() const {
    constexpr int kSize = MaskTiles::kSize;
    const int lane = threadIdx.x % kWarpSize;
    const int first = key_ - lane;
    const Range any = sequence_.queries_of_any({first, first + kWarpSize}, sequence_.q_len);
    const Range all =
        queries_of(first).intersect(queries_of(lesser(first + kWarpSize, sequence_.key_count) - 1));
    bool is_shown = false;
    for (int head = first_head_; head < first_head_ + search_.heads; ++head) {
      for (int query = round_down(any.begin, kSize); query < any.end; query += kWarpSize * kSize) {
        const int own = query + lane * kSize;
        const TileKind kind =
            own < any.end ? search_.tiles.at(sequence_.index, head, own, first) : kHiddenTile;
        if (__any_sync(kAllLanes, kind == kWholeTile && !all.intersect({own, own + kSize}).empty()))
          return kWholeTile;
        is_shown |= shows_any(kind);
      }
    }
    return __any_sync(kAllLanes, is_shown) ? kMixedTile : kHiddenTile;
  }

  __device__ __forceinline__ bool holds_wild_numbers() const {
    const KeyPlace place = inputs_.store.place(sequence_.index, sequence_.k_origin, key_);
    const auto is_wild_in = [&](const ConstHeadsView& view, int64_t channels, bool in_pieces) {
      return view && is_wild(view, view.at(place.origin, kv_head_, place.token), channels, in_pieces);
    };
    return !place.exists() ||
           (is_wild_in(inputs_.k, inputs_.head_dim, search_.in_pieces) |
            is_wild_in(inputs_.v, inputs_.value_dim, search_.in_pieces) |
            is_wild_in(inputs_.k_scale.rows, 1, false) | is_wild_in(inputs_.v_scale.rows, 1, false));
  }

  __device__ __forceinline__ bool is_seen() const {
    const bool are_queries_alike = inputs_.mask.token_stride == 0 && !inputs_.distance_bias;
    const int end = are_queries_alike ? lesser(queries_.begin + 1, queries_.end) : queries_.end;
    for (int head = first_head_; head < first_head_ + search_.heads; ++head) {
      for (int query = queries_.begin; query < end; ++query) {
        if (search_.tiles && !shows_any(search_.tiles.at(sequence_.index, head, query, key_))) {
          query |= MaskTiles::kSize - 1;
        } else if (shows(head, query)) {
          return true;
        }
      }
    }
    return false;
  }

  const Search& search_;
  const AttentionInputs& inputs_;
  Sequence sequence_;
  int kv_head_;
  int first_head_;
  int key_;
  Range queries_;
};

// A warp makes a word.
__global__ void __launch_bounds__(kGapRunKeys)
    spoiled_keys_kernel(const __grid_constant__ Search search, uint32_t* words) {
  ptx::follow_previous_kernel();
  const AttentionInputs& inputs = search.inputs;
  const Work work = search.schedule.work(blockIdx.x);
  if (!work.exists()) return;
  const Span sequence = search.schedule.is_listed() ? search.schedule.sequence(work.item, inputs)
                                                    : Span::of(inputs.sequence(work.item));
  if (work.tile * kGapRunKeys >= sequence.key_count) return;
  const int key = work.tile * kGapRunKeys + threadIdx.x;
  const uint32_t bits = __ballot_sync(kAllLanes, Key(search, sequence, work.head, key).is_spoiled());
  if (threadIdx.x % kWarpSize == 0) words[key_gaps(inputs, sequence, work.head).first_word + key / 32] = bits;
}

// Packed keys need a listing, which keeps the sequences apart whatever their starts are.
struct Plan {
  WorkspaceCarver carver;
  uint32_t* words;
  std::optional<Scheduler> scheduler;
  Schedule schedule;

  explicit Plan(const AttentionInputs& inputs, std::byte* workspace = nullptr)
      : carver(workspace),
        words(carver.take<uint32_t>((inputs.packing.kv_starts ? 1 : inputs.batch) * gap_heads(inputs),
                                    spoiled_words(inputs))) {
    if (inputs.packing.kv_starts) {
      schedule = scheduler.emplace(inputs, carver).add({Side::kKeys, kGapRunKeys, gap_heads(inputs)});
    } else {
      schedule = Schedule::dense(inputs.batch, gap_heads(inputs), ceil_div(inputs.k_len, kGapRunKeys));
    }
  }
};

bool may_hide_keys(const AttentionInputs& inputs) { return inputs.mask || inputs.distance_bias; }

}  // namespace

size_t spoiled_keys_size(const AttentionInputs& inputs) {
  return may_hide_keys(inputs) ? Plan(inputs).carver.size() : 0;
}

void find_spoiled_keys(const Queue& queue, AttentionInputs& inputs, std::byte* workspace) {
  if (!may_hide_keys(inputs)) return;
  const Plan plan(inputs, workspace);
  if (plan.scheduler) plan.scheduler->launch(queue);
  const Search search{
      inputs, MaskTiles::of(inputs), plan.schedule,
      static_cast<int>(do_heads_see_alike(inputs) ? 1 : inputs.group_size()),
      has_whole_pieces(inputs.k, inputs.head_dim) && has_whole_pieces(inputs.v, inputs.value_dim)};
  launch_following(queue, spoiled_keys_kernel, {plan.schedule.tickets(), kGapRunKeys}, search, plan.words);
  inputs.spoiled_keys = plan.words;
}

}  // namespace seqkern::cuda
