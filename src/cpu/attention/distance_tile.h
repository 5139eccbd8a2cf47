// Fetches the bias by distance, for a row or for a tile of scores.
#pragma once

#include "cpu/attention/score_rules.h"
#include "cpu/attention/tile_walk.h"

namespace seqkern::cpu::SEQKERN_ISA {

// What a head adds to the scores of a query. Neither the query nor the keys need exist.
template <class Real>
class DistanceRow {
 public:
  DistanceRow() = default;
  DistanceRow(const DistanceBias& bias, const KeyPattern& band, int64_t head, int64_t query)
      : row_(static_cast<const char*>(bias.table.at(0, head, 0))),
        shift_(bias.reach - query - band.first_position) {}

  // Writes up to a vector more.
  void read(const DistanceBias& bias, Range keys, Real* target) const {
    const int64_t first = keys.begin + shift_;
    const Range inside{clamped(-first, 0, keys.size()), clamped(bias.columns() - first, 0, keys.size())};
    with_stored_type<Real>(bias.table.dtype, [&]<class Stored>(Stored) {
      const auto* row = reinterpret_cast<const Stored*>(row_);
      const int64_t stride = bias.table.channel_stride;
      if (inside.begin > 0) fill<Real>(target, inside.begin, row[0]);
      if (!inside.empty())
        read_elements(row + (first + inside.begin) * stride, stride, inside.size(), target + inside.begin, 0);
      if (inside.end < keys.size())
        fill<Real>(target + inside.end, keys.size() - inside.end, row[2 * bias.reach * stride]);
    });
  }

 protected:
  const char* row_ = nullptr;
  int64_t shift_ = 0;  // From a key to its column, before that is clamped.
};

// The same, for a query that takes its keys in rising order, kKeys at a time.
template <class Real, int64_t kKeys>
class DistanceStream : DistanceRow<Real> {
 public:
  DistanceStream() = default;
  DistanceStream(const DistanceBias& bias, const KeyPattern& band, int64_t head, int64_t query)
      : DistanceRow<Real>(bias, band, head, query) {
    if (bias.table.element_size == sizeof(Real) && bias.table.channel_stride == 1)
      firsts_in_place_ = greater(bias.columns() - kKeys + 1, 0);
  }

  // The biases of the keys from `first` on: where they lie if they can be read there, or else in `copy`.
  SEQKERN_HOST_INLINE const Real* find(const DistanceBias& bias, int64_t first, Real* copy) const {
    const int64_t column = first + this->shift_;
    if (column < 0 || column >= firsts_in_place_) {
      this->read(bias, {first, first + kKeys}, copy);
      return copy;
    }
    const Real* biases = reinterpret_cast<const Real*>(this->row_) + column;
    // The rows' streams are too many for the processor to notice. This tile's last line starts the next.
#pragma GCC unroll 8
    for (int64_t key = kKeys; key < 2 * kKeys; key += kPerLine)
      __builtin_prefetch(biases + key + kPerLine - 1);
    return biases;
  }

 private:
  static constexpr int64_t kPerLine = kCacheLine / sizeof(Real);

  int64_t firsts_in_place_ = 0;  // The columns at which kKeys biases can be read.
};

// A key's biases for a panel are those of the key before, moved by one query. So one line holds them for all
// keys and panels of a stop: it runs along the queries, with the heads interleaved as in a panel.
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
      const DistanceRow<Real> row(bias_, walk.list(), walk.heads().begin + member, walk.queries().begin);
      row.read(bias_, {keys.end - count, keys.end}, of_head_);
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
