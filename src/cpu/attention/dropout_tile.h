// A tile of dropout factors, transposed like the scores: 0 where a weight is dropped.
#pragma once

#include "backend/attention/weight_dropout.h"
#include "cpu/attention/tiling.h"

namespace seqkern::cpu::SEQKERN_ISA {

template <class Tiles>
class DropoutTile {
  using Real = typename Tiles::Real;

 public:
  // A kept weight's factor is kept_scale() with `scales_kept`, and otherwise 1.
  DropoutTile(const AttentionInputs& inputs, bool scales_kept, WorkspaceCarver& carver)
      : inputs_(inputs),
        scales_kept_(scales_kept),
        factors_(take_dense<Real>(carver, inputs.has_dropout ? Tiles::kTileKeys : 0, Tiles::kPanelRows)) {}

  // Returns the factors, or a null matrix without dropout.
  Matrix<Real> generate(const RowSet<Tiles::kPanelRows>& rows, const KeyList& list, Range keys,
                        int64_t width) const {
    if (!inputs_.has_dropout) return {};
    const WeightDropout rule(inputs_.dropout);
    if (!rule.active()) return {};
    for (int64_t row = 0; row < width; row += kLanes<uint32_t>) {
      U32 start_low{};
      U32 start_high{};
      for (int64_t lane = 0; lane < lesser(kLanes<uint32_t>, rows.count - row); ++lane) {
        const uint64_t index =
            inputs_.dropout_index(rows.sequence.index, rows.head[row + lane], rows.query[row + lane]);
        start_low[lane] = static_cast<uint32_t>(index);
        start_high[lane] = static_cast<uint32_t>(index >> 32);
      }
      generate_lanes(rule, start_low, start_high, list, keys, factors_.from(0, row));
    }
    return factors_;
  }

 private:
  [[gnu::flatten]] void generate_lanes(WeightDropout rule, U32 start_low, U32 start_high, const KeyList& list,
                                       Range keys, Matrix<Real> factors) const {
    constexpr int64_t kBlock = WeightDropout::kKeysPerBlock;
    const auto bits_from = [&](int64_t token) {
      const U32 low = start_low + static_cast<uint32_t>(token);
      const U32 high = (low < start_low ? start_high + 1 : start_high) + static_cast<uint32_t>(token >> 32);
      return rule.kept_bits(low, high, [](U32 a, uint32_t b) { return wide_multiply(a, b); });
    };
    const auto scale = static_cast<Real>(scales_kept_ ? rule.kept_scale() : 1);
    const auto put = [&](int64_t key, U32 bits, int64_t place) {
      const I32 kept = (bits & 1U << place) != 0;
      Real* target = factors[key - keys.begin];
      if constexpr (std::is_same_v<Real, float>) {
        store(target, kept ? splat(scale) : F32{});
      } else {
        unroll<kLanes<uint32_t>>([&](int lane) { target[lane] = kept[lane] != 0 ? scale : 0; });
      }
    };
    if (list.tokens) {
      for (int64_t key = keys.begin; key < keys.end; ++key) {
        const int64_t token = list.token(lesser(key, list.key_count - 1));
        put(key, bits_from(round_down(token, kBlock)), token % kBlock);
      }
      return;
    }
    for (int64_t first = round_down(keys.begin, kBlock); first < keys.end; first += kBlock) {
      const U32 bits = bits_from(first);
      const Range wanted = keys.intersect({first, first + kBlock});
      if (wanted.size() == kBlock) {
        unroll<kBlock>([&](int place) { put(first + place, bits, place); });
      } else {
        for (int64_t key = wanted.begin; key < wanted.end; ++key) put(key, bits, key - first);
      }
    }
  }

  const AttentionInputs& inputs_;
  bool scales_kept_;
  Matrix<Real> factors_;
};

}  // namespace seqkern::cpu::SEQKERN_ISA
