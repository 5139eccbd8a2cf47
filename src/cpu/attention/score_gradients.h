// Recomputes a tile's weights from the log-sum-exp, and the gradient of its scores:
//
//   weight   = e^(score - lse)
//   gradient = weight * (dout . v * dropout - delta),  delta = dout . out - dlse
#pragma once

#include "cpu/attention/scores.h"

namespace seqkern::cpu::SEQKERN_ISA {

template <class Tiles>
struct GradientPanel : QueryPanel<Tiles> {
  using Real = typename Tiles::Real;

  // +inf for rows that are not live, which makes their weights 0.
  alignas(kCacheLine) Real lse[Tiles::kPanelRows];
  Real delta[Tiles::kPanelRows];
  Matrix<typename Tiles::Word> douts_by_channel;
};

template <class Tiles>
class ScoreGradients {
  using Real = typename Tiles::Real;
  using Word = typename Tiles::Word;
  using Panel = GradientPanel<Tiles>;
  using V = Vec<Real>;
  static constexpr int64_t kWidth = kLanes<Real>;
  static constexpr int64_t kRows = Tiles::kPanelRows;

 public:
  // With `through_cap` the gradients are those of the scores before the cap, and otherwise after it.
  ScoreGradients(const AttentionBackwardProblem& problem, bool through_cap, Prefetcher& ahead,
                 WorkspaceCarver& carver)
      : problem_(problem),
        value_channels_(problem.value_dim),
        scores_(problem, through_cap, ahead, carver),
        dropout_(problem, true, carver),
        keys_(problem.k, problem.head_dim, static_cast<bool>(problem.dq), ahead, kKeyStream, carver),
        values_(problem.v, problem.value_dim, false, ahead, kValueStream, carver),
        gradients_(take_dense<Real>(carver, Tiles::kTileKeys, kRows)),
        two_rows_(take_dense<Real>(carver, 2, value_channels_.padded)) {}

  void prepare() const { scores_.prepare(); }

  // The words of `memory` that load_panel needs.
  int64_t panel_words() const { return scores_.panel_words() + value_channels_.words * kRows; }

  // Also leaves the panel's packed rows of dout in `dout_rows`.
  void load_panel(Panel& panel, const QueryRows& rows, int64_t number, Word* memory,
                  Matrix<Word> dout_rows) const {
    panel.assign(rows, number * kRows);
    panel.width = round_up(panel.count, kWidth * Tiles::kPack);
    for (int64_t row = 0; row < panel.width; ++row) {
      const Real lse = panel.is_live[row] ? number_in(problem_.lse, panel, row) : -kInfinity<Real>;
      panel.is_live[row] = lse != -kInfinity<Real>;
      panel.lse[row] = panel.is_live[row] ? lse : kInfinity<Real>;
      panel.delta[row] = panel.is_live[row] ? delta_of(panel, row) : 0;
    }
    scores_.load_queries(panel, memory);
    pack_live_rows(panel, problem_.dout, panel.query, value_channels_, dout_rows);
    panel.douts_by_channel = {memory + scores_.panel_words(), kRows};
    transpose(dout_rows, panel.width, value_channels_.words, panel.douts_by_channel);
  }

  // Other rows are zero, so that whatever they hold reaches no gradient.
  static void pack_live_rows(const Panel& panel, const ConstHeadsView& view, const int64_t* tokens,
                             Channels<Tiles> channels, Matrix<Word> target) {
    for (int64_t row = 0; row < panel.width; ++row) {
      if (panel.is_live[row]) {
        Tiles::pack_row(view, view.at(panel.item, panel.head[row], tokens[row]), channels.count, target[row],
                        channels.words);
      } else {
        fill(target[row], channels.words, Word{});
      }
    }
  }

  void load_tile(const KeyList& list, Range keys) {
    keys_.load(list, keys);
    values_.load(list, keys);
  }

  // Fills weights() and gradients(). Returns false, with nothing done, if the mask hides all of these keys.
  bool compute(const Panel& panel, const KeyList& list, Range keys) {
    if (!scores_.open(panel, list, keys)) return false;
    scores_.compute(panel, list, keys_);
    values_.dot(scores_.staircase(), panel.douts_by_channel, gradients_, Update::kAssign);
    const Matrix<Real> dropout = dropout_.generate(panel, list, keys, panel.width);
    if (dropout.data || scores_.cap_slopes().data) {
      differentiate<true>(panel, keys.size(), dropout.data);
    } else {
      differentiate<false>(panel, keys.size(), nullptr);
    }
    return true;
  }

  // Both are [key][query]. The weights are those after dropout.
  Matrix<Real> weights() const { return scores_.tile(); }
  Matrix<Real> gradients() const { return gradients_; }
  const Scores<Tiles>& scores() const { return scores_; }
  KeyTile<Tiles>& keys() { return keys_; }

 private:
  static Real number_in(const ConstHeadsView& view, const Panel& panel, int64_t row) {
    return *static_cast<const Real*>(panel.row_in(view, row));
  }

  Real delta_of(const Panel& panel, int64_t row) const {
    const int64_t padded = value_channels_.padded;
    read_row(problem_.dout, panel.row_in(problem_.dout, row), problem_.value_dim, two_rows_[0], padded);
    read_row(problem_.out, panel.row_in(problem_.out, row), problem_.value_dim, two_rows_[1], padded);
    V sum{};
    for (int64_t channel = 0; channel < padded; channel += kWidth) {
      sum = multiply_add(load(&two_rows_(0, channel)), load(&two_rows_(1, channel)), sum);
    }
    return sum_of_lanes(sum) - (problem_.dlse ? number_in(problem_.dlse, panel, row) : 0);
  }

  template <bool kHasFactors>
  [[gnu::flatten, gnu::noinline]] void differentiate(const Panel& panel, int64_t keys,
                                                     const Real* dropout) const {
    Real* weights = scores_.tile().data;
    Real* gradients = gradients_.data;
    const Real* slopes = scores_.cap_slopes().data;
    const V scale = splat(scores_.tile_scale());
    for (int64_t lane = 0; lane < panel.width; lane += kWidth) {
      const V minus_lse = -load(panel.lse + lane);
      const V delta = load(panel.delta + lane);
      for (int64_t key = 0; key < keys; key += 4) {
        unroll<4>([&](int part) {
          const int64_t at = (key + part) * kRows + lane;
          // No weight is above 1. Huge scores can make it seem so, when the lse has rounded another way.
          const V exponent = min(V{}, multiply_add(load(weights + at), scale, minus_lse));
          const V weight = weight_exp2<Tiles>(exponent * kLog2E<Real>);
          const V kept = kHasFactors && dropout ? load(dropout + at) : splat(Real{1});
          const V slope = kHasFactors && slopes ? load(slopes + at) : splat(Real{1});
          store(gradients + at, weight * (load(gradients + at) * kept - delta) * slope);
          store(weights + at, weight * kept);
        });
      }
    }
  }

  const AttentionBackwardProblem& problem_;
  Channels<Tiles> value_channels_;
  Scores<Tiles> scores_;
  DropoutTile<Tiles> dropout_;
  KeyTile<Tiles> keys_;
  KeyTile<Tiles> values_;
  Matrix<Real> gradients_;
  Matrix<Real> two_rows_;
};

}  // namespace seqkern::cpu::SEQKERN_ISA
