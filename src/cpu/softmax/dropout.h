// Softmax's dropout, a tile at a time.
#pragma once

#include "core/philox.h"
#include "cpu/softmax/sweep.h"

namespace seqkern::cpu::SEQKERN_ISA {

template <class Real>
class TileDropout {
  static constexpr int64_t kWords = kLanes<uint32_t>;
  static constexpr int64_t kGenerators = 2;  // Generators that run side by side, to hide the latency of each.

 public:
  TileDropout(const SoftmaxTiling<Real>& tiling, bool is_needed, WorkspaceCarver& carver)
      : tiling_(tiling),
        memory_(carver.take<Real>(is_needed ? tiling.tile_size + 4 * kGenerators * kWords + 4 : 0)) {}

  // Drops and scales the values. Returns 1 for each that is kept and 0 for the others.
  Matrix<Real> apply(const Dropout& dropout, const Tile& tile, Matrix<Real> values) const {
    const DropoutRule rule(dropout);
    if (!rule.active()) {
      fill(memory_, tile.width, Real{1});
      return {memory_, 0};
    }
    const Matrix<Real> kept = decide(rule, tile);
    const auto scale = static_cast<Real>(rule.kept_scale());
    change_values(tile, values, [=](Vec<Real> value, int64_t line, int64_t index) {
      return load(kept[line] + index) != 0 ? value * scale : Vec<Real>{};
    });
    return kept;
  }

 private:
  Matrix<Real> decide(const DropoutRule& rule, const Tile& tile) const {
    const int64_t row_step = tiling_.lane().stride.index;
    const int64_t axis_step = tiling_.geometry.along().stride.index;
    const int64_t first = tile.group.start.index + tile.positions.begin * axis_step;
    const int64_t line_step = tile.across ? axis_step : row_step;
    const int64_t step = tile.across ? row_step : axis_step;
    if (step == 1 && line_step == tile.count) {
      decide_run(rule, first, tile.lines * tile.count, memory_);
      return {memory_, tile.count};
    }
    const Matrix<Real> kept{memory_, tiling_.pitch};
    for (int64_t line = 0; line < tile.lines; ++line) {
      if (step == 1) {
        decide_run(rule, first + line * line_step, tile.count, kept[line]);
      } else {
        decide_apart(rule, first + line * line_step, step, tile.count, kept[line]);
      }
    }
    return kept;
  }

  // Neighbouring indices use all four words of a block. Writes up to a batch past the count.
  [[gnu::noinline, gnu::flatten]] static void decide_run(DropoutRule rule, int64_t first, int64_t count,
                                                         Real* kept) {
    for (; first % 4 != 0 && count > 0; ++first, --count) *kept++ = rule.keeps(first) ? 1 : 0;
    // With the blocks in this order, transposing within each 16 bytes puts the words in the order of indices.
    const U32 lanes = lane_numbers<uint32_t>();
    const U32 offsets = (lanes & 3) * uint32_t{kWords} + (lanes & ~3U);
    for (int64_t done = 0; done < count; done += 4 * kGenerators * kWords) {
      PhiloxBlock<U32> blocks[kGenerators];
      unroll<kGenerators>([&](int part) {
        const int64_t start = first + done + 4 * kWords * part;
        const U32 low = offsets + static_cast<uint32_t>(start);
        const U32 high = splat(static_cast<uint32_t>(start >> 32));
        blocks[part] = words(rule, low, low < offsets ? high + 1 : high);
      });
      unroll<kGenerators>([&](int part) {
        U32* word = blocks[part].word;
        transpose_quads(word);
        unroll<4>([&](int k) { put(rule, word[k], kept + done + (4 * part + k) * kWords); });
      });
    }
  }

  // Indices that lie apart take a block each.
  [[gnu::noinline, gnu::flatten]] static void decide_apart(DropoutRule rule, int64_t first, int64_t step,
                                                           int64_t count, Real* kept) {
    U32 offset_low{};
    U32 offset_high{};
    unroll<kWords>([&](int lane) {
      const uint64_t offset = lane * static_cast<uint64_t>(step);
      offset_low[lane] = static_cast<uint32_t>(offset);
      offset_high[lane] = static_cast<uint32_t>(offset >> 32);
    });
    for (int64_t done = 0; done < count; done += kWords) {
      const int64_t start = first + done * step;
      const U32 low = offset_low + static_cast<uint32_t>(start);
      const U32 high = offset_high + static_cast<uint32_t>(start >> 32);
      const auto [word] = words(rule, low & ~3U, low < offset_low ? high + 1 : high);
      const auto is_odd = (low & 1) != 0;
      put(rule, (low & 2) != 0 ? (is_odd ? word[3] : word[2]) : (is_odd ? word[1] : word[0]), kept + done);
    }
  }

  static PhiloxBlock<U32> words(const DropoutRule& rule, U32 low, U32 high) {
    return rule.words(low, high, [](U32 a, uint32_t b) { return wide_multiply(a, b); });
  }

  static void put(const DropoutRule& rule, U32 word, Real* kept) {
    const F32 flags = word > rule.threshold ? splat(1.0F) : F32{};
    if constexpr (std::is_same_v<Real, float>) {
      store(kept, flags);
    } else {
      unroll<kWords>([&](int lane) { kept[lane] = flags[lane]; });
    }
  }

  const SoftmaxTiling<Real>& tiling_;
  Real* memory_;
};

}  // namespace seqkern::cpu::SEQKERN_ISA
