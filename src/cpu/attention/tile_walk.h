// The way of a block of panels over the keys.
//
// It stops at each run of a tile's keys that the band and the mask show to any of the panels, and there each
// panel visits the runs that they show to it. Those follow from its own queries, whatever block it is in.
#pragma once

#include "cpu/attention/mask_map.h"

namespace seqkern::cpu::SEQKERN_ISA {

struct Visit {
  int64_t panel = 0;
  Range keys = {};    // Empty where there is no visit.
  Range masked = {};  // The mask changes nothing in the rest of them.
};

template <class Tiles>
class TileWalk {
  using Map = MaskMap<typename Tiles::Real>;
  static constexpr int64_t kKeys = Tiles::kTileKeys;
  static_assert(kKeys <= Map::kMostKeys && kKeys % kCellSide == 0 && kKeyStep<Tiles> <= 2 * kCellSide);

 public:
  explicit TileWalk(const Map& map) : map_(map) {}

  // Goes to the first stop. `share` holds whole tiles. The list and the panels must outlast the walk.
  template <class Panel>
  void start(const KeyList& list, const Panel* panels, int64_t count, Range share = {0, INT64_MAX}) {
    present_.keys = {};
    if (count <= 0) return;
    list_ = &list;
    rows_ = panels;
    count_ = count;
    has_mask_ = map_ && !list.tokens;
    for (int64_t index = 0; index < count; ++index) {
      queries_[index] = panels[index].queries();
      seen_[index] = computed_keys<Tiles>(list, queries_[index]);
    }
    all_ = computed_keys<Tiles>(list, queries()).intersect(share);
    if (all_.empty()) return;
    next_.keys = next_.tile = {all_.begin, all_.begin};
    find_next();
    advance();
  }

  bool is_done() const { return present_.keys.empty(); }

  void advance() {
    present_.keys = next_.keys;
    if (is_done()) return;
    if (has_mask_) present_ = next_;
    find_next();
  }

  const KeyList& list() const { return *list_; }
  const Sequence& sequence() const { return rows_->sequence; }
  int64_t panels() const { return count_; }
  Range heads() const { return rows_->heads; }
  Range queries() const { return {queries_[0].begin, queries_[count_ - 1].end}; }
  Range keys() const { return present_.keys; }

  // Empty at the last stop.
  Range next_keys() const { return next_.keys; }

  // False if no key of this stop can be one that the mask hides from all.
  bool may_hide() const {
    return has_mask_ &&
           (!present_.any.altered_span(keys()).empty() || !list_->keys_of_all(queries()).contains(keys()));
  }

  // Calls body(visit, the one that follows it) for each visit to this stop.
  template <class Body>
  void for_each_visit(Body body) const {
    for (Visit visit = visit_from(present_, 0, 0); !visit.keys.empty();) {
      const Visit following = visit_from(present_, visit.panel, visit.keys.end);
      body(visit, following.keys.empty() && has_mask_ ? visit_from(next_, 0, 0) : following);
      visit = following;
    }
  }

 private:
  struct Stop {
    Range keys;
    Range tile;
    Cells any;  // These two only under a mask.
    Cells of_panel[Blocking::kMostPanels];
  };

  Visit visit_from(const Stop& stop, int64_t panel, int64_t first_key) const {
    for (; panel < count_; ++panel, first_key = 0) {
      const Range keys = stop.keys.intersect(seen_[panel]).intersect({first_key, INT64_MAX});
      if (keys.empty()) continue;
      if (!has_mask_) return {panel, keys};
      const Range run = stop.of_panel[panel].first_shown_run(keys);
      if (!run.empty()) return {panel, run, stop.of_panel[panel].altered_span(run)};
    }
    return {};
  }

  void find_next() {
    for (Range rest{next_.keys.end, next_.tile.end};; rest = next_.tile) {
      next_.keys = has_mask_ ? next_.any.first_shown_run(rest) : rest;
      if (!next_.keys.empty() || rest.end >= all_.end) return;
      next_.tile = {rest.end, lesser(round_down(rest.end, kKeys) + kKeys, all_.end)};
      if (has_mask_) consult_map(next_);
    }
  }

  void consult_map(Stop& stop) const {
    stop.any = {round_down(stop.tile.begin, kStripKeys)};
    for (int64_t panel = 0; panel < count_; ++panel) {
      Cells& cells = stop.of_panel[panel];
      cells = map_.cells(sequence().index, heads(), queries_[panel], stop.tile.intersect(seen_[panel]),
                         stop.any.first_key);
      if constexpr (kCellSide < kKeyStep<Tiles>) {
        const uint64_t pairs = (cells.shown | cells.shown >> 1) & 0x5555555555555555;
        cells.shown = pairs | pairs << 1;
      }
      stop.any.shown |= cells.shown;
      stop.any.altered |= cells.altered;
    }
  }

  const Map& map_;
  const KeyList* list_ = nullptr;
  const RowSet<Tiles::kPanelRows>* rows_ = nullptr;  // The first panel.
  int64_t count_ = 0;
  bool has_mask_ = false;
  Range queries_[Blocking::kMostPanels];
  Range seen_[Blocking::kMostPanels];
  Range all_;
  Stop present_;
  Stop next_;
};

}  // namespace seqkern::cpu::SEQKERN_ISA
