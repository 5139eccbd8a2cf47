// The warps that fetch the tiles which a mask shows. Finding those takes time, so keys and values have a warp
// each, and neither waits for the other's buffers.
#pragma once

#include "cuda/attention/hopper/forward/loader.cuh"
#include "cuda/attention/hopper/forward/masked_tiles.cuh"

namespace seqkern::cuda::hopper::forward {

// Keys are cleared too: the band hides a score whatever it is, but adding -inf does not hide a NaN.
template <class Config>
__device__ __forceinline__ void load_shown_tiles(const Parameters& parameters, Storage<Config>& storage,
                                                 bool are_keys) {
  const uint32_t group_size = parameters.problem.group_size();
  auto* buffers = are_keys ? storage.keys : storage.values;
  auto& ring = are_keys ? storage.key_ring : storage.value_ring;
  TileGaps<Config> gaps(storage, are_keys);
  ptx::RingPosition<Config::kStages> position;
  ptx::RingPosition<Config::kQueryStages> query_position;
  for (MaskedWork work; (work = storage.copy_work(query_position)).steps > 0;) {
    InOrderSource source(work.keys.batch, work.head / group_size);
    const uint32_t* spoiled =
        work.first_gap_word >= 0 ? parameters.problem.spoiled_keys + work.first_gap_word : nullptr;
    // A work that sees nothing still takes its one step.
    const auto is_step = [&](StepKinds kinds) { return kinds.shows_any() || work.tiles == 1; };
    MaskedTiles<Config> tiles(parameters, work);
    for (StepNote note; (note = tiles.next(is_step)).place >= 0; position.advance()) {
      const int key = work.first_key + note.place * Config::kKeys;
      const bool has_gaps = gaps.find_among(parameters.problem, work, key, spoiled);
      if (Config::kMayBias && are_keys) {
        note.bias = TileBias::find<Config::kRows, Config::kKeys>(
            parameters.additions.bias, work.head, key - work.first_query - work.first_position);
        note.bias.line.slope = __fdividef(note.bias.line.slope, parameters.score_rule.early);
      }
      source.seek(key);
      ptx::Mbarrier& full = ring.wait_empty(position);
      if (are_keys && ptx::elect_one()) storage.notes[position.stage] = note;
      gaps.fetch(buffers[position.stage], are_keys ? parameters.k : parameters.v, source, full, has_gaps);
    }
  }
}

}  // namespace seqkern::cuda::hopper::forward
