// On AMX, turns keys into weights with the tile registers and the vector registers at work together.
//
// The scores come in chunks, and each is exponentiated between the tile products of the next. Two chunks stay
// in the level 1 cache, where a tile is stored four times as fast as beyond it.
//
// The weights cannot wait for the tile's maximum, so only the leading chunk raises the references. If the
// sums then show a score far above those, the caller repeats the tile with OnlineSoftmax::weigh.
#pragma once

#include "cpu/attention/online_softmax.h"
#include "cpu/gemm/tile_products.h"

namespace seqkern::cpu::SEQKERN_ISA {

template <int kKeys>
struct OverlappedTiling : Tiling<TileProducts, 2, kKeys> {
  class Overlap;
};

template <int kKeys>
class OverlappedTiling<kKeys>::Overlap {
  using Tiles = OverlappedTiling;
  static constexpr int64_t kRows = Tiles::kPanelRows;
  static constexpr int64_t kChunkKeys = 2 * kTileSide;

  // The most that a tile's weights can add up to in OnlineSoftmax::weigh, where none passes the slack.
  static constexpr float kLargestSum = kKeys << static_cast<int>(kReferenceSlack);

  // Up to here a reference can be scaled before it is subtracted, and err by less than rough_exp2 does.
  static constexpr float kLargestExponent = 256;

 public:
  // As scores.compute and then softmax.weigh without dropout. Returns false if those are still to be done.
  [[gnu::flatten, gnu::noinline]] bool weigh(const Scores<Tiles>& scores, const QueryPanel<Tiles>& panel,
                                             const KeyList& list, const KeyTile<Tiles>& key_tile,
                                             OnlineSoftmax<Tiles>& softmax, Matrix<uint32_t> weights,
                                             Prefetcher& ahead) {
    const Range keys = scores.staircase().keys();
    if (has_failed_ || panel.width != kRows || scores.splits_queries() || key_tile.depth() == 0) return false;
    Weigher weigher{.to_base2 = splat(softmax.to_base2())};
    int64_t chunks_done = 0;
    const auto score_chunk = [&](int64_t first, auto meanwhile) {
      const Matrix<float> chunk = scores.tile().from(chunks_done++ % 2 * kChunkKeys);
      ahead.advance(6);
      tile_microkernel<2, 2, PairTileStep>(key_tile.rows_from(first), panel.queries_by_channel, chunk,
                                           key_tile.depth(), Update::kAssign, meanwhile);
      scores.adjust(panel, list, key_tile, {first, first + kChunkKeys}, chunk.data);
      weigher.scores = chunk.data;
      weigher.end = chunk[kChunkKeys];
      weigher.weights = weights[(first - keys.begin) / Tiles::kPack];
    };

    // A chunk that the band shows to every row leads, so that each has a reference.
    const int64_t leader = clamped(round_down(list.keys_of_all(panel.queries()).begin, kChunkKeys),
                                   keys.begin, keys.end - kChunkKeys);
    score_chunk(leader, Idle{});
    softmax.raise_references(weigher.scores, kChunkKeys);
    for (int half = 0; half < 2; ++half) {
      const F32 offset = softmax.references(half * kTileSide) * -weigher.to_base2;
      if (any(max(offset, -offset) > kLargestExponent)) return false;
      weigher.offsets[half] = offset;
    }
    const int64_t pairs_per_product = ceil_div(kChunkKeys / 2, 4 * ceil_div(key_tile.depth(), kTileSide));
    for (int64_t first = keys.begin; first < keys.end; first += kChunkKeys) {
      if (first != leader) score_chunk(first, [&] { weigher.advance(pairs_per_product); });
    }
    weigher.advance(kChunkKeys / 2);

    // Scores that rose so fast once, as under a position bias, are likely to do so in every tile.
    has_failed_ = any((weigher.sums[0] > kLargestSum) | (weigher.sums[1] > kLargestSum));
    if (has_failed_) return false;
    unroll<2>([&](int half) { softmax.add_to_sums(half * kTileSide, weigher.sums[half]); });
    return true;
  }

 private:
  // pair_lanes in three operations. It may lose a NaN, which the sums keep.
  static U32 round_and_pair(F32 first, F32 second) {
    const auto rounded = [](F32 weights) { return bits_as<__m512i>(bits_as<U32>(weights) + 0x8000); };
    constexpr __mmask64 kLowerHalves = 0x3333333333333333;
    const __m512i upper_halves = _mm512_set4_epi32(0x0f0e, 0x0b0a, 0x0706, 0x0302);
    return bits_as<U32>(
        _mm512_mask_shuffle_epi8(rounded(second), kLowerHalves, rounded(first), upper_halves));
  }

  // Exponentiates a chunk, a few pairs of keys at a time.
  struct Weigher {
    F32 to_base2;
    uint32_t* weights = nullptr;
    const float* scores = nullptr;
    const float* end = nullptr;
    F32 offsets[2] = {};
    F32 sums[2] = {};

    void advance(int64_t pairs) {
      for (; pairs > 0 && scores < end; --pairs, scores += 2 * kRows, weights += kRows) {
        unroll<2>([&](int half) {
          F32 pair[2];
          unroll<2>([&](int key) {
            pair[key] = rough_exp2(
                multiply_add(load(scores + key * kRows + half * kTileSide), to_base2, offsets[half]));
          });
          sums[half] += pair[0] + pair[1];
          store(weights + half * kTileSide, round_and_pair(pair[0], pair[1]));
        });
      }
    }
  };

  bool has_failed_ = false;
};

}  // namespace seqkern::cpu::SEQKERN_ISA
