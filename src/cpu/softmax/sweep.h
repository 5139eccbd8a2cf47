// The loops over a tile, in either orientation.
//
// Their bodies come in two steps. body(of_row) is given a function that turns an array with a number for each
// row into the vector that goes with the elements at hand. It returns a function of (line, index).
#pragma once

#include "cpu/simd/math.h"
#include "cpu/simd/stream.h"
#include "cpu/softmax/tiling.h"

namespace seqkern::cpu::SEQKERN_ISA {

inline auto of_line(int64_t line) {
  return [line](const auto* per_row) { return splat(per_row[line]); };
}

inline auto of_lanes(int64_t index) {
  return [index](const auto* per_row) { return load(per_row + index); };
}

// A Fold combines a row's terms, which it may first change, a batch at a time.
struct Adding {
  static constexpr float kIdentity = 0;
  static constexpr bool kKeeps = false;

  template <class V>
  static V combine(V a, V b) {
    return a + b;
  }

  template <class Batch>
  static void prepare(Batch& /*terms*/) {}
};

struct TakingLargest : Adding {
  static constexpr float kIdentity = -kInfinity<float>;

  template <class V>
  static V combine(V a, V b) {
    return max(a, b);
  }
};

// Adds 2^term.
struct AddingPowers : Adding {
  // Stage by stage for the whole batch: one exponential after another would fill the scheduler with a few
  // long chains, and leave the arithmetic units idle.
  template <class V, int kCount>
  static void prepare(V (&terms)[kCount]) {
    PowerOfTwo<V> parts[kCount];
    unroll<kCount>([&](int k) { parts[k] = split_power(terms[k]); });
    unroll<kCount>([&](int k) { terms[k] = exp2_slope(parts[k].fraction); });
    unroll<kCount>(
        [&](int k) { terms[k] = multiply_add(terms[k], parts[k].fraction, splat(Element<V>{1})); });
    unroll<kCount>([&](int k) { terms[k] = scale_by(terms[k], parts[k].whole); });
  }
};

// Also stores the terms that a Fold combines.
template <class Fold, class Real>
struct Keeping : Fold {
  static constexpr bool kKeeps = true;

  Keeping(Fold /*fold*/, Matrix<Real> target) : kept(target) {}

  Matrix<Real> kept;
};

// Makes a batch of terms, from term(line, index) on. They lie in neighbouring lines if kDown, or else side by
// side.
template <bool kDown, class V, int kCount, class Fold, class Term, class... Memory>
SEQKERN_HOST_INLINE void make_batch(const Fold& fold, int64_t line, int64_t index, V (&terms)[kCount],
                                    Term term, const Memory&... upcoming) {
  constexpr int64_t kLineStep = kDown ? 1 : 0;
  constexpr int64_t kIndexStep = kDown ? 0 : kLanes<Element<V>>;
  constexpr int64_t kPerCacheLine = kCacheLine / sizeof(Element<V>);
  if ((!kDown && kCount > 1) || index % kPerCacheLine == 0) {
#pragma GCC unroll 4
    for (int k = 0; k < kCount; k += kDown ? 1 : kCacheLine / kVectorBytes) {
      (upcoming.fetch(line + k * kLineStep, index + k * kIndexStep), ...);
    }
  }
  unroll<kCount>([&](int k) { terms[k] = term(line + k * kLineStep, index + k * kIndexStep); });
  Fold::prepare(terms);
  if constexpr (Fold::kKeeps) {
    unroll<kCount>([&](int k) { store(fold.kept[line + k * kLineStep] + index + k * kIndexStep, terms[k]); });
  }
}

inline constexpr int kBatch = 4;

template <class Fold, class V>
SEQKERN_HOST_INLINE V combine_batch(const V (&terms)[kBatch]) {
  return Fold::combine(Fold::combine(terms[0], terms[1]), Fold::combine(terms[2], terms[3]));
}

template <class Real, class Fold, class Body, class... Memory>
[[gnu::noinline, gnu::flatten]] void fold_across(const Tile& tile, Real* results, Fold fold, Body body,
                                                 Memory... upcoming) {
  const int64_t lines = tile.lines;
  const int64_t width = tile.width;
  const auto term = [&](int64_t line, int64_t index) { return body(of_lanes(index))(line, index); };
  fill(results, width, Real{Fold::kIdentity});
  int64_t line = 0;
  for (; line + kBatch <= lines; line += kBatch) {
    for (int64_t index = 0; index < width; index += kLanes<Real>) {
      Vec<Real> terms[kBatch];
      make_batch<true>(fold, line, index, terms, term, upcoming...);
      store(results + index, Fold::combine(load(results + index), combine_batch<Fold>(terms)));
    }
  }
  for (; line < lines; ++line) {
    for (int64_t index = 0; index < width; index += kLanes<Real>) {
      Vec<Real> terms[1];
      make_batch<true>(fold, line, index, terms, term, upcoming...);
      store(results + index, Fold::combine(load(results + index), terms[0]));
    }
  }
}

template <class Real, class Fold, class Body, class... Memory>
[[gnu::noinline, gnu::flatten]] void fold_along(const Tile& tile, Real* results, Fold fold, Body body,
                                                Memory... upcoming) {
  using V = Vec<Real>;
  constexpr int64_t kStep = kLanes<Real>;
  const int64_t lines = tile.lines;
  const int64_t width = tile.width;
  const auto term = [&](int64_t line, int64_t index) { return body(of_line(line))(line, index); };
  // As many rows as there are lanes share the work across lanes, which would be most of a short row's.
  V partial[greater(kStep, kBatch)];
  for (int64_t first = 0; first < lines; first += kStep) {
    unroll<kStep>([&](int row) { partial[row] = splat(Real{Fold::kIdentity}); });
    const int64_t end = lesser(first + kStep, lines);
    int64_t line = first;
    for (; width <= 8 * kStep && line + kBatch <= end; line += kBatch) {
      V* totals = partial + (line - first);
      for (int64_t index = 0; index < width; index += kStep) {
        V terms[kBatch];
        make_batch<true>(fold, line, index, terms, term, upcoming...);
        unroll<kBatch>([&](int k) { totals[k] = Fold::combine(totals[k], terms[k]); });
      }
    }
    for (; line < end; ++line) {
      V total = partial[line - first];
      int64_t index = 0;
      for (; index + kBatch * kStep <= width; index += kBatch * kStep) {
        V terms[kBatch];
        make_batch<false>(fold, line, index, terms, term, upcoming...);
        total = Fold::combine(total, combine_batch<Fold>(terms));
      }
      for (; index < width; index += kStep) {
        V terms[1];
        make_batch<false>(fold, line, index, terms, term, upcoming...);
        total = Fold::combine(total, terms[0]);
      }
      partial[line - first] = total;
    }
    store(results + first, reduce_each(partial, [](V a, V b) { return Fold::combine(a, b); }));
  }
}

// Combines the body's terms over each row of the tile, and meanwhile fetches what is upcoming.
template <class Real, class... Arguments>
void fold_rows(const Tile& tile, Real* results, const Arguments&... arguments) {
  if (tile.across) {
    fold_across(tile, results, arguments...);
  } else {
    fold_along(tile, results, arguments...);
  }
}

template <bool kStreams, class Real, class Body, class... Memory>
[[gnu::noinline, gnu::flatten]] void map_lines(const Tile& tile, Matrix<Real> target, Body body,
                                               Memory... upcoming) {
  const int64_t lines = tile.lines;
  const int64_t width = tile.width;
  const auto put = [](Real* place, Vec<Real> value) {
    kStreams ? stream(place, value) : store(place, value);
  };
  if (tile.across) {
    for (int64_t line = 0; line < lines; ++line) {
      for (int64_t index = 0; index < width; index += kLanes<Real>) {
        put(target[line] + index, body(of_lanes(index))(line, index));
      }
    }
    return;
  }
  for (int64_t line = 0; line < lines; ++line) {
    const auto value = body(of_line(line));
    int64_t index = 0;
    for (; index + kBatch * kLanes<Real> <= width; index += kBatch * kLanes<Real>) {
#pragma GCC unroll 4
      for (int k = 0; k < kBatch; k += kCacheLine / kVectorBytes)
        (upcoming.fetch(line, index + k * kLanes<Real>), ...);
      unroll<kBatch>([&](int k) {
        put(target[line] + index + k * kLanes<Real>, value(line, index + k * kLanes<Real>));
      });
    }
    for (; index < width; index += kLanes<Real>) {
      (upcoming.fetch(line, index), ...);
      put(target[line] + index, value(line, index));
    }
  }
}

// Stores the body's values. Along rows, it meanwhile fetches what is upcoming.
template <class Real, class... Arguments>
void map_rows(const Tile& tile, Matrix<Real> target, bool streams, const Arguments&... arguments) {
  if (streams) {
    map_lines<true>(tile, target, arguments...);
  } else {
    map_lines<false>(tile, target, arguments...);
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
