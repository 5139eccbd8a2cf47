// A microkernel for operands that both have a contiguous depth, so that neither is transposed.
//
// A run is 16 bytes of words along the depth. A vector of x holds a run of each of several rows, and a run of
// y is broadcast to meet them. Only the lanes of a run are then left to add up, which takes a quarter of the
// shuffles that whole vectors along the depth would. Up to four rows are bound by loading y instead, and for
// them a run is a whole vector. Long runs also serve a few more rows, which short ones would pad.
#pragma once

#include "cpu/gemm/matrix.h"

namespace seqkern::cpu::SEQKERN_ISA {

inline constexpr int kShortRunBytes = 16;

// A group of rows has up to four vectors. One of six is the only group, and fills at least five.
template <class Encoding, int kRunBytes, int kMostVectors>
struct RunKernel {
  using Word = typename Encoding::Word;
  using Sum = typename Encoding::Sum;
  static constexpr int64_t kWidth = kLanes<Word>;
  static constexpr int64_t kRun = kRunBytes / sizeof(Word);
  static constexpr int64_t kVectorRows = kWidth / kRun;

  // 4 x 6 sums, 4 vectors of x and a run take 29 of 32 registers; 4 x 3 take all 16, with x in memory.
  static constexpr int kLines = kVectorRegisters * 3 / 4 / kMostVectors;
  static constexpr int64_t kGroupRows = kMostVectors * kVectorRows;
  static constexpr int64_t kTurnWords = kCacheLine / sizeof(Word);

  struct Tile {
    const Word* lines[kLines];
    int64_t words;  // Whole runs.
  };

  // Lines in memory, of which each turn of the kernel fetches `step` more bytes.
  struct Fetch {
    const char* first;
    int64_t pitch;
    int64_t step;
  };

  // Up to four rows ask for lines as fast as the caches serve them, and prefetches would only get in the way.
  static constexpr bool kFetches = kGroupRows > 4 || kVectorBytes < 64;

  // The kernel adds lanes only within 16 bytes, and so joins this many vectors into one, of so many rows.
  static constexpr int64_t kJoined = kShortRunBytes / sizeof(Word);
  static constexpr int64_t kJoinedRows = kJoined * kVectorRows;

  // From the joined sums of kWidth lines to (row, line).
  SEQKERN_HOST_INLINE static void separate_rows(Matrix<Sum> joined, Matrix<Sum> target) {
    Vec<Sum> lanes[kWidth];
    unroll<kWidth>([&](int line) { lanes[line] = load(joined[line]); });
    transpose(lanes);
    unroll<kJoinedRows>([&](int row) {
      const Vec<Sum>* shares = lanes + row % kVectorRows * kRun + row / kVectorRows;
      Vec<Sum> sum = shares[0];
      unroll<kRun / kJoined - 1>([&](int other) { sum += shares[(other + 1) * kJoined]; });
      store(target[row], sum);
    });
  }

  // The place of a row's joined vector among the sums of a line.
  static constexpr int64_t place_of(int64_t row) { return row / kJoinedRows * kWidth; }

  // From (row, word) to (run, row, word in the run), for the rows of one group. Those that fill its last
  // vector repeat a row.
  static void interleave(Matrix<const Word> source, int64_t rows, int64_t words, Word* target) {
    const int64_t padded = round_up(rows, kVectorRows);
    for (int64_t row = 0; row < padded; row += kVectorRows) {
      const Word* from[kVectorRows];
      unroll<kVectorRows>([&](int index) { from[index] = source[lesser(row + index, rows - 1)]; });
      for (int64_t word = 0; word < words; word += kRun) {
        unroll<kVectorRows>([&](int index) {
          __builtin_memcpy(target + word * padded + (row + index) * kRun, from[index] + word, kRunBytes);
        });
      }
    }
  }

  // Gives each line's sums for one group, in a row of `sums`.
  template <int kVectors = kMostVectors>
  SEQKERN_HOST_INLINE static void multiply(const Word* group, int64_t rows, const Tile& tile, Fetch fetch,
                                           Matrix<Sum> sums, Update update) {
    if constexpr (kVectors > (kMostVectors > 4 ? 5 : 1)) {
      if (rows <= (kVectors - 1) * kVectorRows)
        return multiply<kVectors - 1>(group, rows, tile, fetch, sums, update);
    }
    multiply_vectors<kVectors>(group, tile, fetch, sums, update);
  }

 private:
  SEQKERN_HOST_INLINE static Vec<Word> broadcast_run(const Word* run) {
#if defined(SEQKERN_SIMD_AVX512)
    if constexpr (kRunBytes == 32)
      return bits_as<Vec<Word>>(_mm512_broadcast_f32x8(_mm256_loadu_ps(reinterpret_cast<const float*>(run))));
    if constexpr (kRunBytes == 16)
      return bits_as<Vec<Word>>(_mm512_broadcast_f32x4(_mm_loadu_ps(reinterpret_cast<const float*>(run))));
#elif defined(SEQKERN_SIMD_AVX2)
    if constexpr (kRun < kWidth)
      return bits_as<Vec<Word>>(_mm256_broadcast_ps(reinterpret_cast<const __m128*>(run)));
#endif
    return load(run);
  }

  template <int kVectors>
  [[gnu::noinline, gnu::flatten]] static void multiply_vectors(const Word* group, const Tile& tile,
                                                               Fetch fetch, Matrix<Sum> sums, Update update) {
    constexpr int kSums = round_up(kMostVectors, kJoined);
    Vec<Sum> totals[kLines][kSums];
    unroll<kLines * kSums>([&](int index) { totals[index / kSums][index % kSums] = Vec<Sum>{}; });
    // The sums of a single vector are too few to hide the latency of a product, so two sets take turns.
    constexpr int kSets = kVectors == 1 && kRun < kWidth ? 2 : 1;
    const auto add_run = [&](int64_t word, int set) {
      Vec<Word> left[kVectors];
      unroll<kVectors>([&](int vector) { left[vector] = load(group + vector * kWidth); });
      group += kVectors * kWidth;
      unroll<kLines>([&](int line) {
        const Vec<Word> right = broadcast_run(tile.lines[line] + word);
        unroll<kVectors>([&](int vector) {
          totals[line][vector + set] = Encoding::accumulate(left[vector], right, totals[line][vector + set]);
        });
      });
    };
    int64_t word = 0;
    for (; word + kTurnWords <= tile.words; word += kTurnWords, fetch.first += fetch.step) {
      // Not through `unroll`: GCC drops the calls of a lambda that only prefetches.
#pragma GCC unroll 8
      for (int line = 0; line < (kFetches ? kLines : 0); ++line)
        __builtin_prefetch(fetch.first + line * fetch.pitch, 0, 3);
      unroll<kTurnWords / kRun>([&](int run) { add_run(word + run * kRun, run % kSets); });
    }
    for (; word < tile.words; word += kRun) add_run(word, 0);
    constexpr auto kAdd = [](Vec<Sum> a, Vec<Sum> b) { return a + b; };
    unroll<kLines>([&](int line) {
      if constexpr (kSets > 1) totals[line][0] += totals[line][1];  // The second stands for absent rows.
      unroll<ceil_div(kVectors, kJoined)>([&](int part) {
        const Vec<Sum> sum =
            reduce_each<Vec<Sum>, decltype(kAdd), kJoined / 2>(totals[line] + part * kJoined, kAdd);
        Sum* target = sums[line] + part * kWidth;
        store(target, update == Update::kAdd ? load(target) + sum : sum);
      });
    });
  }
};

}  // namespace seqkern::cpu::SEQKERN_ISA
