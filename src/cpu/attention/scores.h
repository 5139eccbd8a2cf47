// The scores of a panel of queries against a tile of keys, as the forward and the backward both need them.
#pragma once

#include "cpu/attention/distance_tile.h"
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
        distances_(inputs, carver),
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

  // Calls body(panel, keys) for each visit to the walk's stop, with them as the subject of those below.
  template <class AnyPanel, class Body>
  void visit(const TileWalk<Tiles>& walk, AnyPanel* panels, Body body) {
    if (inputs_.distance_bias) distances_.load(walk);
    walk.for_each_visit([&](const Visit& visit, const Visit& following) {
      if (!following.masked.empty()) mask_.expect(panels[following.panel], following.masked);
      open(panels[visit.panel], walk.list(), visit);
      body(panels[visit.panel], visit.keys);
    });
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
    adjust(panel, list, key_tile, staircase_.keys(), tile_.data);
  }

  // Turns the products of some of the keys into scores.
  void adjust(const Panel& panel, const KeyList& list, const KeyTile<Tiles>& key_tile, Range keys,
              Real* products) const {
    if (key_tile.defers_scales()) scale_by_key(panel, key_tile, keys, products);
    const auto row_of = [&](int64_t key) { return products + (key - keys.begin) * kRows; };
    const Range masked = keys.intersect(masked_);
    const auto mask_biases = [&] { return mask_biases_.from(masked.begin - masked_.begin); };
    if (inputs_.distance_bias) {
      to_scores(panel, keys, products, distances_.biases(panel, keys.begin));
      if (!masked.empty()) modify<false, true>(panel, masked, row_of(masked.begin), false, mask_biases());
    } else if (masked.empty()) {
      to_scores(panel, keys, products, {});
    } else {
      to_scores(panel, {keys.begin, masked.begin}, products, {});
      to_scores(panel, masked, row_of(masked.begin), mask_biases());
      to_scores(panel, {masked.end, keys.end}, row_of(masked.end), {});
    }
    if (!list.keys_of_all(panel.queries()).contains(keys)) hide(panel, list, keys, {products, kRows});
  }

  // [key][query], -inf where hidden. The scores are these times tile_scale(), which is positive.
  Matrix<Real> tile() const { return tile_; }
  Real tile_scale() const { return scales_tile() ? 1 : static_cast<Real>(pending_scale()); }

  // Null without a cap.
  Matrix<Real> cap_slopes() const { return slopes_; }

 private:
  void open(const Panel& panel, const KeyList& list, const Visit& visit) {
    masked_ = visit.masked;
    if (!masked_.empty()) mask_biases_ = mask_.load(panel, masked_, panel.width);
    staircase_.assign(panel, panel.width, list, visit.keys);
  }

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
    return rules_.has_cap() || inputs_.distance_bias || (inputs_.mask && inputs_.mask.dtype != DType::kBool);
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

  [[gnu::noinline]] static void scale_by_key(const Panel& panel, const KeyTile<Tiles>& key_tile, Range keys,
                                             Real* row) {
    for (int64_t key = keys.begin; key < keys.end; ++key, row += kRows) {
      const Real scale = key_tile.pending_scale(key);
      for (int64_t lane = 0; lane < panel.width; lane += kWidth) store(row + lane, load(row + lane) * scale);
    }
  }

  // Scales or caps products, and adds `biases` if there are any.
  void to_scores(const Panel& panel, Range keys, Real* tile, Biases<Real> biases) const {
    if (keys.empty()) return;
    const bool is_scaled = kPack > 1 && scales_tile();
    if (rules_.has_cap()) {
      biases.first ? modify<true, true>(panel, keys, tile, is_scaled, biases)
                   : modify<true, false>(panel, keys, tile, is_scaled, biases);
    } else if (biases.first) {
      modify<false, true>(panel, keys, tile, is_scaled, biases);
    } else if (is_scaled) {
      modify<false, false>(panel, keys, tile, is_scaled, biases);
    }
  }

  template <bool kCap, bool kBias>
  [[gnu::flatten, gnu::noinline]] void modify(const Panel& panel, Range keys, Real* tile, bool is_scaled,
                                              Biases<Real> bias) const {
    const ScoreRules<Real> rules = rules_;  // A copy, which the stores below cannot change.
    Real* slopes = slopes_.data ? slopes_[keys.begin - staircase_.keys().begin] : nullptr;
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
        } else if (kPack > 1 && is_scaled) {
          unroll<4>([&](int part) { four[part] = rules.scaled(four[part]); });
        }
        if constexpr (kBias)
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
  DistanceTile<Tiles> distances_;
  Range masked_;
  Biases<Real> mask_biases_;  // Of masked_.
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
