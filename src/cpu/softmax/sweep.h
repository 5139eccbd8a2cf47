// The loops over a tile, in either orientation.
//
// Their bodies come in two steps. body(of_row) is given a function that turns an array with a number for each
// row into the vector that goes with the elements at hand. It returns a function of (line, index).
#pragma once

#include "cpu/softmax/tiling.h"

namespace seqkern::cpu::SEQKERN_ISA {

struct Adding {
  static constexpr float kIdentity = 0;

  template <class V>
  V operator()(V a, V b) const {
    return a + b;
  }
};

struct TakingLargest {
  static constexpr float kIdentity = -kInfinity<float>;

  template <class V>
  V operator()(V a, V b) const {
    return max(a, b);
  }
};

// Combines term(0) to term(count - 1) in four chains. ahead(n) is called for every kAheadEvery of them.
template <class Real, class Combine, int kAheadEvery, class Term, class Ahead>
SEQKERN_HOST_INLINE Vec<Real> accumulate(int64_t count, Term term, Ahead ahead) {
  constexpr Combine kCombine;
  Vec<Real> chains[4];
  unroll<4>([&](int chain) { chains[chain] = splat(Real{Combine::kIdentity}); });
  int64_t done = 0;
  for (; done + 4 <= count; done += 4) {
    unroll<4>([&](int chain) {
      if (chain % kAheadEvery == 0) ahead(done + chain);
      chains[chain] = kCombine(chains[chain], term(done + chain));
    });
  }
  for (; done < count; ++done) {
    if (done % kAheadEvery == 0) ahead(done);
    chains[0] = kCombine(chains[0], term(done));
  }
  return kCombine(kCombine(chains[0], chains[1]), kCombine(chains[2], chains[3]));
}

// Lane i of the result combines the lanes of vectors[i]. Overwrites the vectors.
template <class Combine, int kRun, class V>
SEQKERN_HOST_INLINE V combine_each(V* vectors) {
  if constexpr (kRun == 0) {
    return vectors[0];
  } else {
    unroll<kRun>([&](int index) {
      const V a = vectors[index];
      const V b = vectors[index + kRun];
      vectors[index] = Combine{}(alternate_runs<kRun, false>(a, b), alternate_runs<kRun, true>(a, b));
    });
    return combine_each<Combine, kRun / 2>(vectors);
  }
}

// Combines the body's terms over each row of the tile, and meanwhile fetches what is upcoming.
template <class Combine, class Real, class Body, class... Memory>
[[gnu::noinline, gnu::flatten]] void fold_rows(const Tile& tile, Real* results, Body body,
                                               Memory... upcoming) {
  constexpr int64_t kStep = kLanes<Real>;
  const int64_t lines = tile.lines;
  const int64_t width = tile.width;
  if (tile.across) {
    for (int64_t index = 0; index < width; index += kStep) {
      const auto term = body([index](const Real* per_row) { return load(per_row + index); });
      store(results + index, accumulate<Real, Combine, 1>(
                                 lines, [&](int64_t line) { return term(line, index); },
                                 [&]([[maybe_unused]] int64_t line) { (upcoming.fetch(line, index), ...); }));
    }
    return;
  }
  // As many rows as there are lanes share the work across lanes, which would be most of a short row's.
  Vec<Real> partial[kStep] = {};
  for (int64_t first = 0; first < lines; first += kStep) {
    for (int64_t line = first; line < lesser(first + kStep, lines); ++line) {
      const auto term = body([line](const Real* per_row) { return splat(per_row[line]); });
      partial[line - first] = accumulate<Real, Combine, kCacheLine / kVectorBytes>(
          width / kStep, [&](int64_t vector) { return term(line, vector * kStep); },
          [&]([[maybe_unused]] int64_t vector) { (upcoming.fetch(line, vector * kStep), ...); });
    }
    store(results + first, combine_each<Combine, kStep / 2>(partial));
  }
}

// Stores the body's values.
template <class Real, class Body>
[[gnu::noinline, gnu::flatten]] void map_rows(const Tile& tile, Matrix<Real> target, Body body) {
  const int64_t lines = tile.lines;
  const int64_t width = tile.width;
  for (int64_t line = 0; line < lines; ++line) {
    if (tile.across) {
#pragma GCC unroll 2
      for (int64_t index = 0; index < width; index += kLanes<Real>) {
        const auto value = body([index](const Real* per_row) { return load(per_row + index); });
        store(target[line] + index, value(line, index));
      }
    } else {
      const auto value = body([line](const Real* per_row) { return splat(per_row[line]); });
#pragma GCC unroll 2
      for (int64_t index = 0; index < width; index += kLanes<Real>)
        store(target[line] + index, value(line, index));
    }
  }
}

// Replaces each vector v by change(v, line, index).
template <class Real, class Change>
[[gnu::noinline, gnu::flatten]] void change_values(const Tile& tile, Matrix<Real> values, Change change) {
  const int64_t lines = tile.lines;
  const int64_t width = tile.width;
  for (int64_t line = 0; line < lines; ++line) {
    for (int64_t index = 0; index < width; index += kLanes<Real>) {
      store(values[line] + index, change(load(values[line] + index), line, index));
    }
  }
}

template <class Real>
void scale_values(const Tile& tile, Matrix<Real> values, Real factor) {
  change_values(tile, values,
                [=](Vec<Real> value, int64_t /*line*/, int64_t /*index*/) { return value * factor; });
}

// Sets what follows the end of each line in its last vector.
template <class Real>
void pad_lines(const Tile& tile, Matrix<Real> values, Real filler) {
  if (tile.count == tile.width) return;
  const int64_t last = tile.width - kLanes<Real>;
  const auto is_inside = lane_numbers<Real>() < static_cast<Real>(tile.count - last);
  for (int64_t line = 0; line < tile.lines; ++line) {
    store(values[line] + last, is_inside ? load(values[line] + last) : splat(filler));
  }
}

}  // namespace seqkern::cpu::SEQKERN_ISA
