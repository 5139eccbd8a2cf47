// Fetches a tile of the mask, transposed like the scores.
#pragma once

#include "cpu/attention/tiling.h"
#include "cpu/simd/convert.h"

namespace seqkern::cpu::SEQKERN_ISA {

enum class MaskEffect { kNone, kSome, kHidesAll };

template <class Tiles>
class MaskTile {
  using Real = typename Tiles::Real;
  static constexpr int64_t kWidth = kLanes<Real>;
  using Rows = RowSet<Tiles::kPanelRows>;

 public:
  MaskTile(const AttentionInputs& inputs, Prefetcher& ahead, WorkspaceCarver& carver)
      : mask_(inputs.mask),
        ahead_(ahead),
        key_count_(inputs.k_len),
        bias_(take_dense<Real>(carver, inputs.mask ? Tiles::kTileKeys : 0, Tiles::kPanelRows)) {}

  // Starts to fetch what the next call of load will read. Any sooner, and rows that lie a power of two apart
  // would push each other out of the cache.
  void expect(const Rows& rows, int64_t first_key) const {
    if (mask_.token_stride == 0 || first_key >= key_count_) return;
    // A row may start in the middle of a line.
    const int64_t keys = Tiles::kTileKeys + kCacheLine / mask_.element_size - 1;
    ahead_.follow(kMaskStream, mask_, rows.row_in(mask_, 0, first_key), rows.queries().size(),
                  lesser(keys, key_count_ - first_key));
  }

  MaskEffect load(const Rows& rows, Range keys, int64_t width) {
    const int64_t present = lesser(keys.end, key_count_) - keys.begin;
    is_shared_ = mask_.token_stride == 0 &&
                 (mask_.head_stride == 0 || rows.head[0] == rows.head[lesser(1, rows.count - 1)]);
    if (is_shared_) {
      read_row(mask_, rows.row_in(mask_, 0, keys.begin), present, bias_.data, round_up(keys.size(), kWidth));
      return effect_of_shared_row(present);
    }
    bool any_visible = false;
    with_mask_type<Real>(mask_.dtype, [&]<class Stored>(Stored) {
      for (int64_t row = 0; row < width; row += kWidth)
        any_visible |= load_lanes<Stored>(rows, row, keys, present);
    });
    return any_visible ? MaskEffect::kSome : MaskEffect::kHidesAll;
  }

  // A function of (key, lane) that gives what to add to those scores. It counts from the tile's key `first`.
  auto bias_from(int64_t first) const {
    const Real* bias = is_shared_ ? bias_.data + first : bias_[first];
    return [bias, is_shared = is_shared_](int64_t key, int64_t lane) {
      return is_shared ? splat(bias[key]) : SEQKERN_ISA::load(bias + key * Tiles::kPanelRows + lane);
    };
  }

 private:
  MaskEffect effect_of_shared_row(int64_t keys) const {
    bool any_visible = false;
    bool any_biased = false;
    for (int64_t key = 0; key < keys; key += kWidth) {
      const Vec<Real> bias = SEQKERN_ISA::load(bias_.data + key);  // Zero past the keys.
      const auto is_key = lane_numbers<Real>() < static_cast<Real>(keys - key);
      any_visible |= any(is_key & (bias != -kInfinity<Real>));
      any_biased |= any(bias != 0);
    }
    if (!any_visible) return MaskEffect::kHidesAll;
    return any_biased ? MaskEffect::kSome : MaskEffect::kNone;
  }

  template <class Stored>
  bool load_lanes(const Rows& rows, int64_t first_row, Range keys, int64_t present) const {
    const Stored* sources[kWidth];
    for (int64_t lane = 0; lane < kWidth; ++lane) {
      sources[lane] = static_cast<const Stored*>(
          rows.row_in(mask_, lesser(first_row + lane, rows.count - 1), keys.begin));
    }
    const int64_t stride = mask_.channel_stride;
    const Matrix<Real> target = bias_.from(0, first_row);
    using Bits = BitsOf<Vec<Real>>;
    Bits unlike_hidden{};
    for (int64_t key = 0; key < keys.size(); key += kWidth) {
      Vec<Real> square[kWidth];
      if (stride == 1 && key + kWidth <= present) {
        unroll<kWidth>([&](int lane) { square[lane] = load_as<Real>(sources[lane] + key); });
      } else {
        unroll<kWidth>([&](int lane) {
          square[lane] = gather<Real>(sources[lane] + key * stride, stride, present - key);
        });
      }
      transpose(square);
      unroll<kWidth>([&](int line) {
        unlike_hidden |= bits_as<Bits>(square[line]) ^ bits_as<Bits>(splat(-kInfinity<Real>));
        store(target[key + line], square[line]);
      });
    }
    return any(unlike_hidden != 0);
  }

  const ConstHeadsView& mask_;
  Prefetcher& ahead_;
  int64_t key_count_;
  Matrix<Real> bias_;
  bool is_shared_ = false;  // All rows have the same mask, as with padding, and bias_ holds it once.
};

}  // namespace seqkern::cpu::SEQKERN_ISA
