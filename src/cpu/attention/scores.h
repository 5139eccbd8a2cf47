// The scores of a panel of queries against a tile of keys, as the forward and the backward both need them.
#pragma once

#include "cpu/attention/dropout_tile.h"
#include "cpu/attention/key_tile.h"
#include "cpu/attention/mask_tile.h"
#include "cpu/attention/score_rules.h"

namespace seqkern::cpu::SEQKERN_ISA {

// Queries packed for multiplying: a lane for each.
template <class Tiles>
struct QueryPanel : RowSet<Tiles::kPanelRows> {
  int64_t width;  // The rows, in whole vectors of words.
  Matrix<typename Tiles::Word> queries_by_channel;
  Matrix<typename Tiles::Word> remainders_by_channel;  // See Scores::splits_queries.
};

template <class Tiles>
class Scores {
  using Real = typename Tiles::Real;
  using Word = typename Tiles::Word;
  using Panel = QueryPanel<Tiles>;
  static constexpr int64_t kPack = Tiles::kPack;
  static constexpr int64_t kWidth = kLanes<Real>;
  static constexpr int64_t kRows = Tiles::kPanelRows;

 public:
  // `keeps_slopes` asks for the cap's derivative.
  Scores(const AttentionInputs& inputs, bool keeps_slopes, Prefetcher& ahead, WorkspaceCarver& carver)
      : inputs_(inputs),
        channels_(inputs.head_dim),
        rules_(inputs, pending_scale()),
        mask_(inputs, ahead, carver),
        tile_(take_dense<Real>(carver, Tiles::kTileKeys, kRows)),
        scales_(carver.take<Real>(channels_.padded)),
        row_(carver.take<Real>(channels_.padded)),
        packed_(take_staggered<Word>(carver, (splits_queries() ? 2 : 1) * kRows, channels_.words)) {
    if (keeps_slopes && rules_.has_cap()) slopes_ = take_dense<Real>(carver, Tiles::kTileKeys, kRows);
  }

  void prepare() const { read_scales(inputs_, pending_scale(), scales_, channels_.padded); }

  // The words that a panel's queries take.
  int64_t panel_words() const { return (splits_queries() ? 2 : 1) * channels_.words * kRows; }

  // Packs the rows that the panel has been assigned into `memory`, times the scale.
  void load_queries(Panel& panel, Word* memory) const {
    panel.queries_by_channel = {memory, kRows};
    panel.remainders_by_channel = panel.queries_by_channel.from(channels_.words);
    for (int64_t row = 0; row < panel.width; ++row) {
      if (panel.is_live[row]) {
        read_row(inputs_.q, panel.row_like_q(inputs_.q, row), channels_.count, row_, channels_.padded);
      } else {
        fill(row_, channels_.padded, Real{});
      }
      pack_scaled_row(row);
    }
    transpose(packed_, panel.width, channels_.words, panel.queries_by_channel);
    if (splits_queries())
      transpose(packed_.from(kRows), panel.width, channels_.words, panel.remainders_by_channel);
  }

  // Says what comes after panels[index], when a block of panels passes over the tiles of keys.
  template <class AnyPanel>
  void expect_next(const AnyPanel* panels, int64_t count, int64_t index, Range tile) const {
    index + 1 < count ? mask_.expect(panels[index + 1], tile.begin) : mask_.expect(panels[0], tile.end);
  }

  // Fills tile(). Returns false, with nothing done, if the mask hides all of these keys from the panel.
  bool compute(const Panel& panel, const KeyList& list, const KeyTile<Tiles>& key_tile, Range keys) {
    const MaskEffect effect =
        inputs_.mask && !list.tokens ? mask_.load(panel, keys, panel.width) : MaskEffect::kNone;
    if (effect == MaskEffect::kHidesAll) return false;
    const bool is_masked = effect == MaskEffect::kSome;
    key_tile.dot(keys, panel.queries_by_channel, panel.width, tile_, Update::kAssign);
    if (splits_queries()) key_tile.dot(keys, panel.remainders_by_channel, panel.width, tile_, Update::kAdd);
    if (rules_.has_cap()) {
      is_masked ? modify<true, true>(panel, keys) : modify<true, false>(panel, keys);
    } else if (is_masked) {
      modify<false, true>(panel, keys);
    } else if (kPack > 1 && scales_tile()) {
      modify<false, false>(panel, keys);
    }
    if (!list.keys_of_all(panel.queries()).contains(keys)) hide(panel, list, keys);
    return true;
  }

  // [key][query], -inf where hidden. The scores are these times tile_scale(), which is positive.
  Matrix<Real> tile() const { return tile_; }
  Real tile_scale() const { return scales_tile() ? 1 : static_cast<Real>(pending_scale()); }

  // Null without a cap.
  Matrix<Real> cap_slopes() const { return slopes_; }

 private:
  // Rounding scaled queries to bf16 would cost accuracy. So pairs take only the sign of a common scale, and
  // leave its size for later. A scale per channel cannot wait: those queries are the sum of two bf16 numbers.
  double pending_scale() const {
    const double size = __builtin_fabs(inputs_.scale);
    return kPack > 1 && size >= FLT_MIN ? size : 1;
  }

  // Whether the pending scale must come before the softmax. Hiding keys needs none.
  bool scales_tile() const {
    return rules_.has_cap() || (inputs_.mask && inputs_.mask.dtype != DType::kBool);
  }
  bool splits_queries() const { return kPack > 1 && inputs_.channel_scale; }

  void pack_scaled_row(int64_t row) const {
    for (int64_t word = 0; word < channels_.words; word += kWidth) {
      Vec<Real> scaled[kPack];
      unroll<kPack>([&](int part) {
        const int64_t channel = word * kPack + part * kWidth;
        scaled[part] = load(row_ + channel) * load(scales_ + channel);
      });
      store(&packed_(row, word), Tiles::pack_along_row(scaled));
      if constexpr (kPack > 1) {
        if (!splits_queries()) continue;
        unroll<kPack>([&](int part) { scaled[part] -= bits_as<F32>(round_to_bfloat16(scaled[part])); });
        store(&packed_(kRows + row, word), Tiles::pack_along_row(scaled));
      }
    }
  }

  template <bool kCap, bool kMask>
  [[gnu::flatten, gnu::noinline]] void modify(const Panel& panel, Range keys) const {
    const ScoreRules<Real> rules = rules_;  // A copy, which the stores below cannot change.
    const bool is_scaled = kPack > 1 && scales_tile();
    Real* tile = tile_.data;
    Real* slopes = slopes_.data;
    const auto bias = mask_.bias();
    for (int64_t lane = 0; lane < panel.width; lane += kWidth) {
      for (int64_t key = 0; key < keys.size(); key += 4) {
        const auto at = [&](int part) { return (key + part) * kRows + lane; };
        Vec<Real> four[4];
        unroll<4>([&](int part) { four[part] = load(tile + at(part)); });
        if constexpr (kCap) {
          rules.to_cap_tanh(four);
          if (slopes) {
            unroll<4>([&](int part) {
              store(slopes + at(part), multiply_add(-four[part], four[part], splat(Real{1})));
            });
          }
          unroll<4>([&](int part) { four[part] = rules.uncap(four[part]); });
        } else if (is_scaled) {
          unroll<4>([&](int part) { four[part] = rules.scaled(four[part]); });
        }
        if constexpr (kMask)
          unroll<4>([&](int part) { four[part] = rules.biased(four[part], bias(key + part, lane)); });
        unroll<4>([&](int part) { store(tile + at(part), four[part]); });
      }
    }
  }

  void hide(const Panel& panel, const KeyPattern& pattern, Range keys) const {
    const auto within_tile = [&](int64_t key) { return clamped(key - keys.begin, 0, keys.size()); };
    for (int64_t lane = 0; lane < panel.count; lane += kWidth) {
      Real begins[kWidth];
      Real ends[kWidth];
      Range visible_to_all{0, keys.size()};
      for (int64_t index = 0; index < kWidth; ++index) {
        const Range seen = pattern.keys_of(panel.query[lesser(lane + index, panel.count - 1)]);
        const Range visible{within_tile(seen.begin), within_tile(seen.end)};
        begins[index] = static_cast<Real>(visible.begin);
        ends[index] = static_cast<Real>(visible.end);
        visible_to_all = visible_to_all.intersect(visible);
      }
      const auto hide_among = [&](int64_t first, int64_t end) {
        for (int64_t key = first; key < end; ++key) {
          const Vec<Real> position = splat(static_cast<Real>(key));
          const Vec<Real> hidden = splat(-kInfinity<Real>);
          const Vec<Real> scores = position >= load(begins) ? load(&tile_(key, lane)) : hidden;
          store(&tile_(key, lane), position < load(ends) ? scores : hidden);
        }
      };
      hide_among(0, visible_to_all.begin);
      hide_among(greater(visible_to_all.begin, visible_to_all.end), keys.size());
    }
  }

  const AttentionInputs& inputs_;
  Channels<Tiles> channels_;
  ScoreRules<Real> rules_;
  MaskTile<Tiles> mask_;
  Matrix<Real> tile_;
  Matrix<Real> slopes_;
  Real* scales_;
  Real* row_;
  Matrix<Word> packed_;
};

// Weights that are about to be rounded to bf16 need not be more accurate than that.
template <class Tiles, class V>
SEQKERN_HOST_INLINE V weight_exp2(V x) {
  if constexpr (Tiles::kPack > 1) {
    return rough_exp2(x);
  } else {
    return exp2(x);
  }
}

}  // namespace seqkern::cpu::SEQKERN_ISA
