// Fetches the bias by distance, for a row or for a tile of scores.
#pragma once

#include "cpu/attention/score_rules.h"
#include "cpu/attention/tile_walk.h"

namespace seqkern::cpu::SEQKERN_ISA {

// Writes what a head adds to the scores of a query for some keys, and up to a vector more. Neither need
// exist.
template <class Real>
void read_distances(const DistanceBias& bias, const KeyPattern& band, int64_t head, int64_t query, Range keys,
                    Real* target) {
  const int64_t first = bias.reach + keys.begin - query - band.first_position;  // A column, but not clamped.
  const Range inside{clamped(-first, 0, keys.size()), clamped(bias.columns() - first, 0, keys.size())};
  with_stored_type<Real>(bias.table.dtype, [&]<class Stored>(Stored) {
    const auto* row = static_cast<const Stored*>(bias.table.at(0, head, 0));
    const int64_t stride = bias.table.channel_stride;
    // What follows is read next. Decoding has too many such streams for the processor to notice them.
    const Range ahead = Range{first + keys.size(), first + 2 * keys.size()}.intersect({0, bias.columns()});
    for (int64_t column = ahead.begin; column < ahead.end; column += kCacheLine / sizeof(Stored))
      __builtin_prefetch(row + column * stride);
    if (inside.begin > 0) fill<Real>(target, inside.begin, row[0]);
    if (!inside.empty())
      read_elements(row + (first + inside.begin) * stride, stride, inside.size(), target + inside.begin, 0);
    if (inside.end < keys.size())
      fill<Real>(target + inside.end, keys.size() - inside.end, row[2 * bias.reach * stride]);
  });
}

// A key's biases for a panel are those of the key before, moved along by one query. So a single line holds
// them for all keys and panels of a stop: it runs along the queries, with the heads interleaved as in a
// panel.
template <class Tiles>
class DistanceTile {
  using Real = typename Tiles::Real;
  static constexpr int64_t kMostRows = Blocking::kMostPanels * Tiles::kPanelRows;
  static constexpr int64_t kSpareLanes = Tiles::kPack * kLanes<Real>;  // Behind a panel's last row.
  static constexpr int64_t kMostKeys = Tiles::kTileKeys + 2;  // A block's first and last query may be cut.

 public:
  DistanceTile(const AttentionInputs& inputs, WorkspaceCarver& carver)
      : bias_(inputs.distance_bias),
        of_head_(carver.take<Real>(bias_ ? kMostKeys + kMostRows + kSpareLanes + kLanes<Real> : 0)),
        line_(carver.take<Real>(bias_ ? kMostKeys * inputs.group_size() + kMostRows + kSpareLanes : 0)) {}

  [[gnu::noinline]] void load(const TileWalk<Tiles>& walk) {
    const Range keys = walk.keys();
    const int64_t heads = walk.heads().size();
    const int64_t count = keys.size() + walk.queries().size() - 1 + ceil_div(kSpareLanes, heads);
    first_lag_ = walk.queries().begin - (keys.end - 1);
    for (int64_t member = 0; member < heads; ++member) {
      read_distances(bias_, walk.list(), walk.heads().begin + member, walk.queries().begin,
                     {keys.end - count, keys.end}, of_head_);
      for (int64_t place = 0; place < count; ++place)
        line_[place * heads + member] = of_head_[count - 1 - place];
    }
  }

  Biases<Real> biases(const RowSet<Tiles::kPanelRows>& rows, int64_t first_key) const {
    const int64_t heads = rows.heads.size();
    return {line_ + (rows.query[0] - first_key - first_lag_) * heads + (rows.head[0] - rows.heads.begin),
            -heads};
  }

 private:
  const DistanceBias& bias_;
  Real* of_head_;
  Real* line_;
  int64_t first_lag_ = 0;  // The query less the key, at the start of the line.
};

}  // namespace seqkern::cpu::SEQKERN_ISA
