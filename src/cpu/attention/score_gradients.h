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
  static constexpr int64_t kPack = Tiles::kPack;
  static constexpr int64_t kWidth = kLanes<Real>;
  static constexpr int64_t kRows = Tiles::kPanelRows;

 public:
  // A tile's weights after dropout and its gradients, as the products take them.
  struct Operands {
    Matrix<Word> weights;  // Left operands that sum over the queries.
    Matrix<Word> gradients;
    Matrix<Word> gradients_by_key;  // A right operand that sums over the keys.
  };

  // `for_products` asks for operands(), with the gradients of the scores before the cap. Otherwise there is
  // gradients(), with those after it.
  ScoreGradients(const AttentionBackwardProblem& problem, bool for_products, Prefetcher& ahead,
                 WorkspaceCarver& carver)
      : problem_(problem),
        value_channels_(problem.value_dim),
        scores_(problem, for_products, ahead, carver),
        dropout_(problem, true, carver),
        keys_(problem.k, problem.head_dim, static_cast<bool>(problem.dq), ahead, kKeyStream, carver),
        values_(problem.v, problem.value_dim, false, ahead, kValueStream, carver),
        gradients_(take_dense<Real>(carver, Tiles::kTileKeys, kRows)),
        two_rows_(take_dense<Real>(carver, 2, value_channels_.padded)),
        for_products_(for_products) {
    if constexpr (kPack == 1) {
      operands_ = {scores_.tile(), gradients_, gradients_};
    } else if (for_products) {
      operands_ = {take_dense<Word>(carver, Tiles::kTileKeys, kRows / kPack),
                   take_dense<Word>(carver, Tiles::kTileKeys, kRows / kPack),
                   take_dense<Word>(carver, Tiles::kTileKeys / kPack, kRows)};
    }
  }

  void prepare() const { scores_.prepare(); }

  // The words of `memory` that load_panel needs.
  int64_t panel_words() const { return scores_.panel_words() + value_channels_.words * kRows; }

  // Also leaves the panel's packed rows of dout in `dout_rows`.
  void load_panel(Panel& panel, const QueryRows& rows, int64_t number, Word* memory,
                  Matrix<Word> dout_rows) const {
    panel.assign(rows, number * kRows);
    panel.width = round_up(panel.count, kWidth * kPack);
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

  // Fills operands() or gradients(). Returns false, with nothing done, if the mask hides all of these keys.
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

  const Operands& operands() const { return operands_; }
  Matrix<Real> gradients() const { return gradients_; }  // [key][query]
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
    const Real* scores = scores_.tile().data;
    Real* products = gradients_.data;
    const Real* slopes = scores_.cap_slopes().data;
    const V scale = splat(scores_.tile_scale());
    const Operands operands = operands_;  // A copy, which the stores below cannot change.
    const bool for_products = kPack == 1 || for_products_;
    for (int64_t lane = 0; lane < panel.width; lane += kPack * kWidth) {
      V minus_lse[kPack];
      V delta[kPack];
      unroll<kPack>([&](int part) {
        minus_lse[part] = -load(panel.lse + lane + part * kWidth);
        delta[part] = load(panel.delta + lane + part * kWidth);
      });
      const auto differentiate_square = [&](int64_t key) {
        Square weights;
        Square gradients;
        unroll<kPack * kPack>([&](int index) {
          const int row = index / kPack;
          const int part = index % kPack;
          const int64_t at = (key + row) * kRows + lane + part * kWidth;
          // No weight is above 1. Huge scores can make it seem so, when the lse has rounded another way.
          const V exponent = min(V{}, multiply_add(load(scores + at), scale, minus_lse[part]));
          const V weight = weight_exp2<Tiles>(exponent * kLog2E<Real>);
          const V kept = kHasFactors && dropout ? load(dropout + at) : splat(Real{1});
          const V slope = kHasFactors && slopes ? load(slopes + at) : splat(Real{1});
          weights[row][part] = weight * kept;
          gradients[row][part] = weight * (load(products + at) * kept - delta[part]) * slope;
          if (!for_products) store(products + at, gradients[row][part]);
        });
        if (for_products) pack(weights, gradients, key, lane, operands);
      };
      for (int64_t key = 0; key < keys; key += 4)
        unroll<4 / kPack>([&](int square) { differentiate_square(key + square * kPack); });
    }
  }

  // As many keys, by as many vectors of queries, as a word has numbers.
  using Square = V[kPack][kPack];

  static void pack(const Square& weights, const Square& gradients, int64_t key, int64_t lane,
                   const Operands& operands) {
    unroll<kPack>([&](int part) {
      const int64_t at = ((key + part) * kRows + lane) / kPack;
      store(operands.weights.data + at, Tiles::pack_along_row(weights[part]));
      store(operands.gradients.data + at, Tiles::pack_along_row(gradients[part]));
      if constexpr (kPack > 1) {
        store(operands.gradients_by_key.data + key / kPack * kRows + lane + part * kWidth,
              Tiles::pack_along_column({gradients[0][part], gradients[1][part]}));
      }
    });
  }

  const AttentionBackwardProblem& problem_;
  Channels<Tiles> value_channels_;
  Scores<Tiles> scores_;
  DropoutTile<Tiles> dropout_;
  KeyTile<Tiles> keys_;
  KeyTile<Tiles> values_;
  Matrix<Real> gradients_;
  Matrix<Real> two_rows_;
  bool for_products_;
  Operands operands_;
};

}  // namespace seqkern::cpu::SEQKERN_ISA
