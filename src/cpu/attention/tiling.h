// How the tiled kernels cut up the scores.
//
// A tile of scores is held transposed: a row is a key and a lane is a query. Softmax then needs no work
// across lanes, keys and values are broadcast from rows as they come, and any head size runs at full speed.
#pragma once

#include "cpu/attention/pattern.h"
#include "cpu/gemm/prefetcher.h"
#include "cpu/isa.h"

namespace seqkern::cpu::SEQKERN_ISA {

// A way to multiply, and the size of a tile: a panel of kVectors vectors of queries against kKeys keys.
//
// Narrower panels repeat more loads of keys, and wider ones waste more on a causal diagonal. The keys are a
// multiple of the microkernel's rows: few keep the scores in the level 1 cache, and many make the sums long.
template <class Products, int kVectors, int kKeys>
struct Tiling : Products {
  static constexpr int64_t kPanelRows = kVectors * kLanes<typename Products::Real>;
  static constexpr int64_t kTileKeys = kKeys;

  struct Overlap {};  // See overlapped_softmax.h.
};

// A tile is trimmed in steps of this many keys. The passes over its scores take four at a time.
template <class Tiles>
inline constexpr int64_t kKeyStep = Tiles::kStep > 4 ? Tiles::kStep : 4;

// What a worker's Prefetcher follows.
enum Stream { kKeyStream, kValueStream, kMaskStream };

// Has a tensor's rows for some panels prefetched. They must not be gathered.
template <class Tiles, class View>
void expect_panels(Prefetcher& ahead, const View& view, int64_t channels, const QueryRows& rows,
                   Range panels) {
  const Range queries{panels.begin * Tiles::kPanelRows / rows.heads,
                      ceil_div(lesser(panels.end * Tiles::kPanelRows, rows.count), rows.heads)};
  ahead.add_to_backlog(view, rows.sequence.q_origin, {rows.first_head, rows.first_head + rows.heads}, queries,
                       channels);
}

// A number of channels, with the sizes that it has when packed.
template <class Tiles>
struct Channels {
  int64_t count;
  int64_t depth;   // The words that hold them.
  int64_t words;   // The same, in whole vectors.
  int64_t padded;  // The numbers in those words.

  explicit Channels(int64_t channels)
      : count(channels),
        depth(ceil_div(channels, Tiles::kPack)),
        words(round_up(depth, kLanes<typename Tiles::Word>)),
        padded(words * Tiles::kPack) {}
};

// Widens a range to multiples of `step`.
inline Range align_outward(Range range, int64_t step) {
  return range.empty() ? Range{} : Range{round_down(range.begin, step), round_up(range.end, step)};
}

// The keys that a panel computes: they follow from its own queries, whatever block it is in.
template <class Tiles>
Range computed_keys(const KeyPattern& pattern, Range queries) {
  return align_outward(pattern.keys_of_any(queries), kKeyStep<Tiles>);
}

// A task is a block of panels that pass over the key tiles together, so that each tile is packed once for
// all. Results do not depend on the size of a block, which can therefore suit the number of threads.
struct Blocking {
  static constexpr int64_t kMostPanels = 16;

  int64_t panels_per_block = 1;

  // For `units` lists of `panels` panels each. Packing a tile costs `packing_cost` panels' work on it.
  Blocking(int64_t units, int64_t panels, int workers, int64_t panel_bytes, double packing_cost) {
    // With a small level 2 cache, long heads lose more by packing for few panels than by overflowing it.
    const int64_t block_bytes = greater(l2_cache_bytes() / 2, 512 << 10);
    const int64_t most = clamped(block_bytes / panel_bytes, 1, lesser(panels, kMostPanels));
    double least_time = kInfinity<double>;
    for (int64_t size = 1; size <= most; ++size) {
      const int64_t rounds = ceil_div(units * ceil_div(panels, size), workers);
      // Threads do not finish together: allow for part of a task's time at the end.
      const double time = (static_cast<double>(rounds) + (workers > 1 ? 0.25 : 0)) *
                          (static_cast<double>(size) + packing_cost);
      if (time >= least_time) continue;
      least_time = time;
      panels_per_block = size;
    }
  }

  // Empty where a list of gathered rows ends before the block.
  Range panels_of(int64_t block, int64_t panels) const {
    return {block * panels_per_block, lesser((block + 1) * panels_per_block, panels)};
  }
};

// AMX multiplies so fast that packing weighs more.
template <class Tiles>
inline constexpr double kPackingCost = Tiles::kStep > 4 ? 0.6 : 0.15;

}  // namespace seqkern::cpu::SEQKERN_ISA
