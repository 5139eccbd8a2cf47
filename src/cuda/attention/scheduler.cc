#include "cuda/attention/scheduler.h"

#include <stdexcept>

namespace seqkern::cuda {

Scheduler::Scheduler(const AttentionInputs& inputs, WorkspaceCarver& carver, bool lists)
    : inputs_(inputs), carver_(carver), is_listed_(lists || inputs.packing) {
  if (is_listed_) lists_.sequences = carver.take<StoredSpan>(inputs.sequences(), 2);
}

Schedule Scheduler::add(const Cut& cut) {
  const int64_t rows = (cut.side == Side::kKeys ? inputs_.k_len : most_queries(inputs_)) * cut.token_rows;
  const int64_t tiles = ceil_div(rows, cut.tile_rows);
  if (!is_listed_) {
    return Schedule::dense(cut.has_shared_keys_once ? inputs_.kv_batch : inputs_.batch, cut.heads, tiles,
                           cut.order, cut.splits, cut.splits * inputs_.q_len);
  }

  int64_t places = inputs_.sequences() * tiles;
  if (inputs_.packing) {
    const int64_t tokens = cut.side == Side::kKeys ? inputs_.k_len : inputs_.q_len;
    places = lesser(places, tokens * cut.token_rows / cut.tile_rows + inputs_.sequences());
  }
  if (cut.splits > 1) places += cut.splits;
  if (lists_.count == kMostCuts) throw std::logic_error("a call has more schedules than a listing takes");
  const int number = lists_.count++;
  lists_.cuts[number] = cut;
  lists_.lists[number] = carver_.take<Listing>(places);
  lists_.capacities[number] = static_cast<uint32_t>(places);
  return Schedule::listed(cut.heads, cut.order, lists_.lists[number], places, lists_.sequences);
}

}  // namespace seqkern::cuda
