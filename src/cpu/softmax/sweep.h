// The loops over a tile, in either orientation.
//
// Their bodies come in two steps. body(of_row) is given a function that turns an array with a number for each
// row into the vector that goes with the elements at hand. It returns a function of (line, index), which
// should refer to what the body has captured: GCC would make copies anew for every row.
//
// A sweep may write where it reads. So a last vector that overlaps is computed first, and stored last.
#pragma once

#include "cpu/simd/stream.h"
#include "cpu/softmax/folds.h"
#include "cpu/softmax/tiling.h"

namespace seqkern::cpu::SEQKERN_ISA {

inline constexpr int kBatch = 4;

inline auto of_line(int64_t line) {
  return [line](const auto* per_row) { return splat(per_row[line]); };
}

inline auto of_lanes(int64_t index) {
  return [index](const auto* per_row) { return load(per_row + index); };
}

// Vectors that are worked on together, from (line, index) on. They lie in neighbouring lines if kDown, or
// else side by side.
template <class Real, int kCount, bool kDown>
struct Batch {
  int64_t line;
  int64_t index;
  Vec<Real> vectors[kCount] = {};

  int64_t line_of(int k) const { return kDown ? line + k : line; }
  int64_t index_of(int k) const { return kDown ? index : index + k * kLanes<Real>; }

  // Once for each cache line of Real.
  template <class... Memory>
  SEQKERN_HOST_INLINE void fetch(const Memory&... upcoming) const {
    if ((kDown || kCount == 1) && index % (kCacheLine / sizeof(Real)) != 0) return;
#pragma GCC unroll 4
    for (int k = 0; k < kCount; k += kDown ? 1 : kCacheLine / kVectorBytes) {
      (upcoming.fetch(line_of(k), index_of(k)), ...);
    }
  }

  template <class Fold, class Term>
  void make(const Fold& fold, Term term) {
    unroll<kCount>([&](int k) { vectors[k] = fold.prepare(term(line_of(k), index_of(k))); });
  }

  template <class Fold>
  void keep(const Fold& fold) const {
    unroll<kCount>([&](int k) { fold.keep(line_of(k), index_of(k), vectors[k]); });
  }

  template <class Fold, class Term, class... Memory>
  SEQKERN_HOST_INLINE void run(const Fold& fold, Term term, const Memory&... upcoming) {
    fetch(upcoming...);
    make(fold, term);
    keep(fold);
  }

  template <class Fold>
  Vec<Real> combined(const Fold& fold) const {
    static_assert(kCount == 1 || kCount == 4);
    if constexpr (kCount == 1) {
      return vectors[0];
    } else {
      return fold.combine(fold.combine(vectors[0], vectors[1]), fold.combine(vectors[2], vectors[3]));
    }
  }
};

template <class Real, class Fold, class Body, class... Memory>
[[gnu::noinline, gnu::flatten]] void fold_across(const Sheet tile, Real* results, Fold fold, Body body,
                                                 Memory... upcoming) {
  const int64_t last_index = tile.count - kLanes<Real>;
  Vec<Real> last_total = splat(Real{Fold::kIdentity});
  const auto fold_lines = [&]<int kCount>(Batch<Real, kCount, true> last) {
    if (tile.overlaps()) last.make(fold, body(of_lanes(last_index)));
    for (int64_t index = 0; index < tile.whole; index += kLanes<Real>) {
      Batch<Real, kCount, true> batch{last.line, index};
      batch.run(fold, body(of_lanes(index)), upcoming...);
      store(results + index, fold.combine(load(results + index), batch.combined(fold)));
    }
    if (!tile.overlaps()) return;
    last.keep(fold);
    last_total = fold.combine(last_total, last.combined(fold));
  };
  fill(results, tile.width, Real{Fold::kIdentity});
  int64_t line = 0;
  for (; line + kBatch <= tile.lines; line += kBatch) fold_lines(Batch<Real, kBatch, true>{line, last_index});
  for (; line < tile.lines; ++line) fold_lines(Batch<Real, 1, true>{line, last_index});
  if (tile.overlaps()) store(results + last_index, last_total);
}

// Lines of up to this many vectors get code without a loop, whose upkeep would cost as much as their work.
inline constexpr int kShortLine = 8;

template <class Real>
bool is_short(const Sheet& tile) {
  return tile.whole <= kShortLine * kLanes<Real>;
}

// Calls visit(batch) for the first `whole` elements of a line.
template <class Real, bool kIsShort, class Visit>
SEQKERN_HOST_INLINE void for_batches(int64_t line, int64_t whole, Visit visit) {
  int64_t index = 0;
  for (; !kIsShort && index + kBatch * kLanes<Real> <= whole; index += kBatch * kLanes<Real>) {
    visit(Batch<Real, kBatch, false>{line, index});
  }
#pragma GCC unroll 16
  for (int k = 0; k < (kIsShort ? kShortLine : kBatch - 1); ++k, index += kLanes<Real>) {
    if (index >= whole && (k > 0 || !kIsShort)) return;
    visit(Batch<Real, 1, false>{line, index});
  }
}

// Combines a line's terms, down to one for each lane.
template <class Real, bool kIsShort, class Fold, class Term, class... Memory>
SEQKERN_HOST_INLINE Vec<Real> fold_line(const Sheet& tile, int64_t line, const Fold& fold, Term term,
                                        const Memory&... upcoming) {
  Vec<Real> total = splat(Real{Fold::kIdentity});
  Batch<Real, 1, false> last{line, tile.count - kLanes<Real>};
  if (tile.overlaps()) {
    last.make(fold, term);
    total = lane_numbers<Real>() >= static_cast<Real>(tile.width - tile.count) ? last.vectors[0] : total;
  }
  for_batches<Real, kIsShort>(line, tile.whole, [&](auto batch) {
    batch.run(fold, term, upcoming...);
    total = fold.combine(total, batch.combined(fold));
  });
  if (tile.overlaps()) last.keep(fold);
  return total;
}

template <bool kIsShort, class Real, class Fold, class Body, class... Memory>
[[gnu::noinline, gnu::flatten]] void fold_along(const Sheet tile, Real* results, Fold fold, Body body,
                                                Memory... upcoming) {
  using V = Vec<Real>;
  constexpr int64_t kStep = kLanes<Real>;
  // As many rows as there are lanes share the work across lanes, which would be most of a short row's.
  V partial[kStep];
  for (int64_t first = 0; first < tile.lines; first += kStep) {
    const int64_t end = lesser(first + kStep, tile.lines);
    if (end - first < kStep) unroll<kStep>([&](int row) { partial[row] = splat(Real{Fold::kIdentity}); });
    for (int64_t line = first; line < end; ++line)
      partial[line - first] = fold_line<Real, kIsShort>(tile, line, fold, body(of_line(line)), upcoming...);
    store(results + first, reduce_each(partial, [&](V a, V b) { return fold.combine(a, b); }));
  }
}

// Combines the body's terms over each row of the tile, and meanwhile fetches what is upcoming.
template <class Real, class... Arguments>
void fold_rows(const Sheet& tile, Real* results, const Arguments&... arguments) {
  if (tile.across) {
    fold_across(tile, results, arguments...);
  } else if (is_short<Real>(tile)) {
    fold_along<true>(tile, results, arguments...);
  } else {
    fold_along<false>(tile, results, arguments...);
  }
}

template <bool kStreams, class Stored, class V>
SEQKERN_HOST_INLINE void put(Stored* place, V value) {
  if constexpr (kStreams) {
    stream(place, value);
  } else {
    store_as(place, value);
  }
}

template <class Real, bool kIsShort, bool kStreams, class Stored, class Value, class... Memory>
SEQKERN_HOST_INLINE void map_line(const Sheet& tile, int64_t line, Stored* target, Value value,
                                  const Memory&... upcoming) {
  const int64_t last = tile.count - kLanes<Real>;
  const Vec<Real> last_value = tile.overlaps() ? value(line, last) : Vec<Real>{};
  for_batches<Real, kIsShort>(line, tile.whole, [&]<int kCount>(Batch<Real, kCount, false> batch) {
    batch.fetch(upcoming...);
    unroll<kCount>([&](int k) { put<kStreams>(target + batch.index_of(k), value(line, batch.index_of(k))); });
  });
  if (tile.overlaps()) store_as(target + last, last_value);
}

// Stores the body's values. Along rows, it meanwhile fetches what is upcoming.
template <class Real, bool kStreams = false, class Stored, class Body, class... Memory>
[[gnu::noinline, gnu::flatten]] void map_rows(const Sheet tile, Matrix<Stored> target, Body body,
                                              Memory... upcoming) {
  using V = Vec<Real>;
  if (tile.across) {
    const int64_t last = tile.count - kLanes<Real>;
    for (int64_t line = 0; line < tile.lines; ++line) {
      const V last_value = tile.overlaps() ? body(of_lanes(last))(line, last) : V{};
      for (int64_t index = 0; index < tile.whole; index += kLanes<Real>) {
        put<kStreams>(target[line] + index, body(of_lanes(index))(line, index));
      }
      if (tile.overlaps()) store_as(target[line] + last, last_value);
    }
    return;
  }
  const auto map_along = [&]<bool kIsShort>(std::bool_constant<kIsShort>) {
    for (int64_t line = 0; line < tile.lines; ++line)
      map_line<Real, kIsShort, kStreams>(tile, line, target[line], body(of_line(line)), upcoming...);
  };
  is_short<Real>(tile) ? map_along(std::true_type{}) : map_along(std::false_type{});
}

// Along rows: sums a line's terms and at once stores its values, whose of_row gives that sum. Loads and
// stores then alternate finely enough for the processor's own prefetchers.
template <class Real, bool kStreams = false, class Terms, class Values>
[[gnu::noinline, gnu::flatten]] void sum_and_map_rows(const Sheet tile, Matrix<Real> target, Terms terms,
                                                      Values values) {
  const auto sweep = [&]<bool kIsShort>(std::bool_constant<kIsShort>) {
    for (int64_t line = 0; line < tile.lines; ++line) {
      const Real sum = sum_of_lanes(fold_line<Real, kIsShort>(tile, line, Adding{}, terms(of_line(line))));
      map_line<Real, kIsShort, kStreams>(tile, line, target[line],
                                         values([sum](const Real* /*per_row*/) { return splat(sum); }));
    }
  };
  is_short<Real>(tile) ? sweep(std::true_type{}) : sweep(std::false_type{});
}

// Replaces each vector v by change(v, line, index).
template <class Real, class Change>
[[gnu::noinline, gnu::flatten]] void change_values(const Sheet& tile, Matrix<Real> values, Change change) {
  const int64_t lines = tile.lines;
  const int64_t width = tile.width;
  for (int64_t line = 0; line < lines; ++line) {
    for (int64_t index = 0; index < width; index += kLanes<Real>) {
      store(values[line] + index, change(load(values[line] + index), line, index));
    }
  }
}

template <class Real>
void scale_values(const Sheet& tile, Matrix<Real> values, Real factor) {
  change_values(tile, values,
                [=](Vec<Real> value, int64_t /*line*/, int64_t /*index*/) { return value * factor; });
}

// Fills up lines that are shorter than a vector.
template <class Real>
void pad_lines(const Sheet& tile, Matrix<Real> values, Real filler) {
  if (!tile.needs_padding()) return;
  const auto is_inside = lane_numbers<Real>() < static_cast<Real>(tile.count);
  for (int64_t line = 0; line < tile.lines; ++line) {
    store(values[line], is_inside ? load(values[line]) : splat(filler));
  }
}

}  // namespace seqkern::cpu::SEQKERN_ISA
