// The two products of decoding: a few rows against a tile of keys or values that is read in place.
//
// Memory sets their pace, and keeps up only if it is asked for lines evenly and from several pages at once.
// So each prefetches as much of its next tile as it has read of this one.
#pragma once

#include "core/views.h"
#include "cpu/attention/row_addresses.h"
#include "cpu/far_fetch.h"
#include "cpu/gemm/matrix.h"
#include "cpu/simd/convert.h"

namespace seqkern::cpu::SEQKERN_ISA {

// A usual tile's values stay in the level 1 cache while they are read by columns. With half as many keys, the
// work between the products would take a tenth more of the time.
inline constexpr int64_t kDecodeKeys = 64;

// The queries that share a reading of the tile.
inline constexpr int kRowsAtOnce = 4;

using TileRows = RowAddresses<kDecodeKeys>;  // A short tile is padded.

// One of some key heads that lie side by side, and take turns at each tile.
struct Abreast {
  int64_t index;
  int64_t count;
};

// Goes through the eighths of a tile side by side, a line of each at a time.
class NextTile {
  static constexpr int kParts = 8;
  static constexpr int64_t kPartRows = kDecodeKeys / kParts;

 public:
  NextTile() = default;  // Fetches nothing.

  // The present tile is read once for each kRowsAtOnce of the `query_rows`. Heads abreast have one long row
  // for each key, and each head fetches its share of those rows.
  NextTile(const ConstHeadsView& view, const TileRows& rows, int64_t channels, int64_t query_rows,
           Abreast head, FarFetch fetch)
      : rows_(rows.data()),
        end_(rows_ + kPartRows),
        row_bytes_(head.count * channels * view.element_size),
        interval_(kParts * kCacheLine * ceil_div(query_rows, kRowsAtOnce)),
        bytes_until_step_(view.channel_stride == 1 ? 0 : INT64_MAX),
        fetch_(fetch) {
    if (head.index == 0) return;
    rows_ += head.index * kPartRows / head.count;
    byte_ = head.index * kPartRows % head.count * channels * view.element_size;
  }

  // Call for at most kParts lines at a time.
  void keep_pace(int64_t bytes_read) {
    bytes_until_step_ -= bytes_read;
    if (bytes_until_step_ >= 0) [[likely]]
      return;
    bytes_until_step_ += interval_;
#pragma GCC unroll 8  // GCC drops the call of a lambda that only prefetches.
    for (int part = 0; part < kParts; ++part) fetch_(rows_[part * kPartRows] + byte_);
    byte_ += kCacheLine;
    if (byte_ < row_bytes_) return;
    byte_ = 0;
    if (++rows_ == end_) bytes_until_step_ = INT64_MAX;
  }

 private:
  const char* const* rows_ = nullptr;
  const char* const* end_ = nullptr;
  int64_t row_bytes_ = 0;
  int64_t interval_ = 0;
  int64_t bytes_until_step_ = INT64_MAX;
  int64_t byte_ = 0;
  FarFetch fetch_;
};

template <class Stored>
struct StreamedTile {
  const TileRows& rows;
  int64_t keys;
  int64_t channels;  // Whole vectors.
  NextTile next;

  const Stored* row(int64_t key) const { return reinterpret_cast<const Stored*>(rows[key]); }
};

// The keys, or vectors of a value, that go with kRows rows: eight or more sums hide the FMA's latency.
template <int kRows>
inline constexpr int kSumsPerRow = kRows * 4 < kVectorRegisters ? 4 : 2;

// Goes through each kCount places from both ends to the middle. Rows that are read at an even stride lead the
// processor to fetch some beyond the last, which at the end of a page would waste an eighth of memory's time.
template <int64_t kCount>
constexpr int64_t inward(int64_t step) {
  return (step & kCount / 2) != 0 ? step ^ (kCount / 2 - 1) : step;
}

// For each length of a tile, its keys with each 16 in that order: most pages hold a multiple of those.
struct KeyOrders {
  uint8_t of_length[kDecodeKeys + 1][kDecodeKeys];
};

inline constexpr KeyOrders kKeyOrders = [] {
  KeyOrders orders{};
  for (int64_t length = 0; length <= kDecodeKeys; ++length) {
    for (int64_t step = 0, listed = 0; listed < length; ++step) {
      if (inward<16>(step) < length)
        orders.of_length[length][listed++] = static_cast<uint8_t>(inward<16>(step));
    }
  }
  return orders;
}();

// scores[row][key] = queries[row] . tile[key]. The rest of the last vector is of no use.
template <int kRows = kRowsAtOnce, class Real, class Stored>
[[gnu::flatten, gnu::noinline]] void dot_with_keys(Matrix<Real> queries, int64_t rows,
                                                   StreamedTile<Stored> tile, Matrix<Real> scores) {
  constexpr int64_t kWidth = kLanes<Real>;
  constexpr int kAtOnce = static_cast<int>(lesser(kWidth, kSumsPerRow<kRows>));
  // Keys so far apart start to add up their lanes in registers.
  constexpr int64_t kSpacing = kWidth / kAtOnce;
  for (; rows >= kRows; rows -= kRows, queries = queries.from(kRows), scores = scores.from(kRows)) {
    for (int64_t first = 0; first < tile.keys; first += kWidth) {
      Vec<Real> products[kRows][kSpacing];
      for (int64_t key = 0; key < kSpacing; ++key) {
        const Stored* sources[kAtOnce];
        unroll<kAtOnce>([&](int index) { sources[index] = tile.row(first + key + index * kSpacing); });
        Vec<Real> sums[kRows * kAtOnce];
        unroll<kRows * kAtOnce>([&](int index) { sums[index] = Vec<Real>{}; });
        for (int64_t channel = 0; channel < tile.channels; channel += kWidth) {
          tile.next.keep_pace(kAtOnce * kWidth * sizeof(Stored));
          unroll<kAtOnce>([&](int turn) {
            const auto index = static_cast<int>(inward<kAtOnce>(turn));
            const Vec<Real> numbers = load_as<Real>(sources[index] + channel);
            unroll<kRows>([&](int row) {
              Vec<Real>& sum = sums[row * kAtOnce + index];
              sum = multiply_add(load(&queries(row, channel)), numbers, sum);
            });
          });
        }
        unroll<kRows>([&](int row) {
          products[row][key] = sum_each<Vec<Real>, kWidth / 2, kSpacing>(sums + row * kAtOnce);
        });
      }
      unroll<kRows>(
          [&](int row) { store(&scores(row, first), sum_each<Vec<Real>, kSpacing / 2>(products[row])); });
    }
  }
  if constexpr (kRows > 1) {
    if (rows > 0) dot_with_keys<kRows / 2>(queries, rows, tile, scores);
  }
}

// add_values for kRows rows, from `channel` on, in the widest pieces that fit.
template <int kRows, int kVectors, class Real, class Stored>
void add_value_strip(Matrix<Real> weights, StreamedTile<Stored>& tile, Matrix<Real> outputs,
                     int64_t channel) {
  constexpr int64_t kWidth = kLanes<Real>;
  for (; channel + kVectors * kWidth <= tile.channels; channel += kVectors * kWidth) {
    Vec<Real> sums[kRows * kVectors];
    unroll<kRows * kVectors>([&](int index) { sums[index] = Vec<Real>{}; });
    for (int64_t step = 0; step < tile.keys; ++step) {
      const int64_t key = kKeyOrders.of_length[tile.keys][step];
      tile.next.keep_pace(kVectors * kWidth * sizeof(Stored));
      const Stored* source = tile.row(key) + channel;
      unroll<kVectors>([&](int vector) {
        const Vec<Real> numbers = load_as<Real>(source + vector * kWidth);
        unroll<kRows>([&](int row) {
          Vec<Real>& sum = sums[row * kVectors + vector];
          sum = multiply_add(splat(weights(row, key)), numbers, sum);
        });
      });
    }
    unroll<kRows * kVectors>([&](int index) {
      Real* output = &outputs(index / kVectors, channel + index % kVectors * kWidth);
      store(output, sums[index] + load(output));
    });
  }
  if constexpr (kVectors > 1) add_value_strip<kRows, kVectors / 2>(weights, tile, outputs, channel);
}

// outputs[row] += the sum over the keys of weights[row][key] times tile[key].
template <int kRows = kRowsAtOnce, class Real, class Stored>
[[gnu::flatten, gnu::noinline]] void add_values(Matrix<Real> weights, int64_t rows, StreamedTile<Stored> tile,
                                                Matrix<Real> outputs) {
  for (; rows >= kRows; rows -= kRows, weights = weights.from(kRows), outputs = outputs.from(kRows)) {
    add_value_strip<kRows, kSumsPerRow<kRows>>(weights, tile, outputs, 0);
  }
  if constexpr (kRows > 1) {
    if (rows > 0) add_values<kRows / 2>(weights, rows, tile, outputs);
  }
}

}  // namespace seqkern::cpu::SEQKERN_ISA
