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
        packed_(take_staggered<Word>(carver, parts() * kRows, channels_.words)) {
    if (keeps_slopes && rules_.has_cap()) slopes_ = take_dense<Real>(carver, Tiles::kTileKeys, kRows);
  }

  void prepare() const { read_scales(inputs_, pending_scale(), scales_, channels_.padded); }

  // See pending_scale.
  bool splits_queries() const { return kPack > 1 && inputs_.channel_scale; }

  // The words that a panel's queries take.
  int64_t panel_words() const { return parts() * channels_.words * kRows; }

  // Packs the rows that the panel has been assigned into `memory`, times the scale.
  void load_queries(Panel& panel, Word* memory) const {
    panel.queries_by_channel = {memory, kRows};
    panel.remainders_by_channel = panel.queries_by_channel.from(channels_.words);
    with_stored_type<Real>(inputs_.q.dtype, [&]<class Stored>(Stored) {
      for (int64_t row = 0; row < panel.width; ++row) {
        if (panel.is_live[row]) {
          pack_scaled_row(static_cast<const Stored*>(panel.row_like_q(inputs_.q, row)), packed_.from(row));
        } else {
          for (int64_t part = 0; part < parts(); ++part)
            fill(packed_[part * kRows + row], channels_.words, Word{});
        }
      }
    });
    transpose(packed_, panel.width, channels_.words, panel.queries_by_channel);
    if (splits_queries())
      transpose(packed_.from(kRows), panel.width, channels_.words, panel.remainders_by_channel);
  }

  // Says what comes after panels[index], when a block of panels passes over the tiles of keys.
  template <class AnyPanel>
  void expect_next(const AnyPanel* panels, int64_t count, int64_t index, Range tile) const {
    index + 1 < count ? mask_.expect(panels[index + 1], tile.begin) : mask_.expect(panels[0], tile.end);
  }

  // Makes these keys the subject of the functions below. Returns false if the mask hides all of them.
  bool open(const Panel& panel, const KeyList& list, Range keys) {
    const MaskEffect effect =
        inputs_.mask && !list.tokens ? mask_.load(panel, keys, panel.width) : MaskEffect::kNone;
    is_masked_ = effect == MaskEffect::kSome;
    staircase_.assign(panel, panel.width, list, keys);
    return effect != MaskEffect::kHidesAll;
  }

  const Staircase<Tiles>& staircase() const { return staircase_; }

  // Fills tile(). A backward has to round its scores as its forward did, which may have been decoding.
  void compute(const Panel& panel, const KeyList& list, const KeyTile<Tiles>& key_tile,
               bool as_decoding = false) const {
    if constexpr (kPack == 1) {
      if (as_decoding) key_tile.dot_as_decoding(staircase_, panel.queries_by_channel, tile_);
    }
    if (!as_decoding) key_tile.dot(staircase_, panel.queries_by_channel, tile_, Update::kAssign);
    if (splits_queries()) key_tile.dot(staircase_, panel.remainders_by_channel, tile_, Update::kAdd);
    adjust(panel, list, staircase_.keys(), tile_.data);
  }

  // Turns the products of some of the keys into scores.
  void adjust(const Panel& panel, const KeyList& list, Range keys, Real* products) const {
    if (rules_.has_cap()) {
      is_masked_ ? modify<true, true>(panel, keys, products) : modify<true, false>(panel, keys, products);
    } else if (is_masked_) {
      modify<false, true>(panel, keys, products);
    } else if (kPack > 1 && scales_tile()) {
      modify<false, false>(panel, keys, products);
    }
    if (!list.keys_of_all(panel.queries()).contains(keys)) hide(panel, list, keys, {products, kRows});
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
    constexpr double kMost = 0x1p126;  // The softmax multiplies it by log2(e).
    if (kPack == 1 || size < FLT_MIN) return 1;
    return size < kMost ? size : kMost;
  }

  // Whether the pending scale must come before the softmax. Hiding keys needs none.
  bool scales_tile() const {
    return rules_.has_cap() || (inputs_.mask && inputs_.mask.dtype != DType::kBool);
  }

  int64_t parts() const { return splits_queries() ? 2 : 1; }

  template <class Stored>
  SEQKERN_HOST_INLINE void pack_scaled_row(const Stored* source, Matrix<Word> target) const {
    const int64_t stride = inputs_.q.channel_stride;
    for (int64_t word = 0; word < channels_.words; word += kWidth) {
      Vec<Real> scaled[kPack];
      unroll<kPack>([&](int part) {
        const int64_t channel = word * kPack + part * kWidth;
        scaled[part] = load_as<Real>(source + channel * stride, stride, channels_.count - channel) *
                       load(scales_ + channel);
      });
      store(&target(0, word), Tiles::pack_along_row(scaled));
      if constexpr (kPack > 1) {
        if (!splits_queries()) continue;
        unroll<kPack>([&](int part) { scaled[part] -= bits_as<F32>(round_to_bfloat16(scaled[part])); });
        store(&target(kRows, word), Tiles::pack_along_row(scaled));
      }
    }
  }

  template <bool kCap, bool kMask>
  [[gnu::flatten, gnu::noinline]] void modify(const Panel& panel, Range keys, Real* tile) const {
    const ScoreRules<Real> rules = rules_;  // A copy, which the stores below cannot change.
    const bool is_scaled = kPack > 1 && scales_tile();
    Real* slopes = slopes_.data;
    const auto bias = mask_.bias_from(keys.begin - staircase_.keys().begin);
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

  [[gnu::noinline]] static void hide(const Panel& panel, const KeyPattern& pattern, Range keys,
                                     Matrix<Real> tile) {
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
          const Vec<Real> scores = position >= load(begins) ? load(&tile(key, lane)) : hidden;
          store(&tile(key, lane), position < load(ends) ? scores : hidden);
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
  bool is_masked_ = false;
  Staircase<Tiles> staircase_;
  Matrix<Real> tile_;
  Matrix<Real> slopes_;
  Real* scales_;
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
