// Work across lanes: transposition and reductions.
#pragma once

#include "cpu/simd/vector.h"

namespace seqkern::cpu::SEQKERN_ISA {

// Lane i of the result is lane kSource(i) of a followed by b.
template <auto kSource, class V, int... kIndex>
SEQKERN_HOST_INLINE V shuffle(V a, V b, std::integer_sequence<int, kIndex...> /*lanes*/) {
  return __builtin_shufflevector(a, b, kSource(kIndex)...);
}

template <class V>
using LaneIndices = std::make_integer_sequence<int, kLanes<Element<V>>>;

// Takes the even (or odd) runs of kRun lanes from a and b in turn.
template <int kRun, bool kOdd, class V>
SEQKERN_HOST_INLINE V alternate_runs(V a, V b) {
  constexpr auto kSource = [](int lane) {
    return (lane & ~kRun) + (kOdd ? kRun : 0) + ((lane & kRun) != 0 ? kLanes<Element<V>> : 0);
  };
  return shuffle<kSource>(a, b, LaneIndices<V>{});
}

// Interleaves the lower (or upper) halves of each 16 bytes of a and b: the shuffle that is cheap everywhere.
template <bool kUpper, class V>
SEQKERN_HOST_INLINE V zip_quads(V a, V b) {
  constexpr auto kSource = [](int lane) {
    return (lane & ~3) + (lane & 3) / 2 + (kUpper ? 2 : 0) + (lane & 1) * kLanes<Element<V>>;
  };
  return shuffle<kSource>(a, b, LaneIndices<V>{});
}

// Transposes each 16 bytes of four vectors of 32-bit elements.
template <class V>
SEQKERN_HOST_INLINE void transpose_quads(V* four) {
  const V zipped[4] = {zip_quads<false>(four[0], four[2]), zip_quads<true>(four[0], four[2]),
                       zip_quads<false>(four[1], four[3]), zip_quads<true>(four[1], four[3])};
  four[0] = zip_quads<false>(zipped[0], zipped[2]);
  four[1] = zip_quads<true>(zipped[0], zipped[2]);
  four[2] = zip_quads<false>(zipped[1], zipped[3]);
  four[3] = zip_quads<true>(zipped[1], zipped[3]);
}

// Finishes a transposition whose squares of side kRun are transposed already.
template <int kRun, class V, int kCount>
SEQKERN_HOST_INLINE void transpose_squares(V (&rows)[kCount]) {
  if constexpr (kRun < kCount) {
    unroll<kCount / 2>([&](int pair) {
      const int row = pair / kRun * 2 * kRun + pair % kRun;
      const V upper = alternate_runs<kRun, false>(rows[row], rows[row + kRun]);
      rows[row + kRun] = alternate_runs<kRun, true>(rows[row], rows[row + kRun]);
      rows[row] = upper;
    });
    transpose_squares<2 * kRun>(rows);
  }
}

// Transposes as many vectors as there are lanes.
template <class V, int kCount>
SEQKERN_HOST_INLINE void transpose(V (&rows)[kCount]) {
  if constexpr (sizeof(Element<V>) == 4) {
    unroll<kCount / 4>([&](int quad) { transpose_quads(rows + 4 * quad); });
    transpose_squares<4>(rows);
  } else {
    transpose_squares<1>(rows);
  }
}

// Lane i of the result combines the lanes of vectors[i]. Overwrites the vectors.
//
// It can be done in two steps with the same bits. The first takes every kSpacing-th vector, and leaves
// kSpacing lanes of each. The second takes the kSpacing results, from a kRun of kSpacing / 2.
template <class V, class Combine, int kRun = kLanes<Element<V>> / 2, int kSpacing = 1>
SEQKERN_HOST_INLINE V reduce_each(V* vectors, Combine combine) {
  if constexpr (kRun < kSpacing) {
    return vectors[0];
  } else {
    unroll<kRun / kSpacing>([&](int index) {
      const V a = vectors[index];
      const V b = vectors[index + kRun / kSpacing];
      vectors[index] = combine(alternate_runs<kRun, false>(a, b), alternate_runs<kRun, true>(a, b));
    });
    return reduce_each<V, Combine, kRun / 2, kSpacing>(vectors, combine);
  }
}

template <class V, int kRun = kLanes<Element<V>> / 2, int kSpacing = 1>
SEQKERN_HOST_INLINE V sum_each(V* vectors) {
  constexpr auto kAdd = [](V a, V b) { return a + b; };
  return reduce_each<V, decltype(kAdd), kRun, kSpacing>(vectors, kAdd);
}

// Combines the first 2 * kRun lanes.
template <int kRun, class V, class Combine>
SEQKERN_HOST_INLINE Element<V> reduce_lanes(V vector, Combine combine) {
  if constexpr (kRun == 0) {
    return vector[0];
  } else {
    return reduce_lanes<kRun / 2>(combine(vector, alternate_runs<kRun, true>(vector, vector)), combine);
  }
}

template <class V>
SEQKERN_HOST_INLINE Element<V> sum_of_lanes(V vector) {
  return reduce_lanes<kLanes<Element<V>> / 2>(vector, [](V a, V b) { return a + b; });
}

template <class V>
SEQKERN_HOST_INLINE Element<V> max_of_lanes(V vector) {
  return reduce_lanes<kLanes<Element<V>> / 2>(vector, [](V a, V b) { return max(a, b); });
}

// 0, 1, 2 and so on.
template <class T>
SEQKERN_HOST_INLINE Vec<T> lane_numbers() {
  Vec<T> numbers{};
  unroll<kLanes<T>>([&](int lane) { numbers[lane] = static_cast<T>(lane); });
  return numbers;
}

}  // namespace seqkern::cpu::SEQKERN_ISA
