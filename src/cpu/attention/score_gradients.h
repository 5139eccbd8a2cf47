// Recomputes a tile's weights from the queries' terms, and the gradient of its scores:
//
//   gradient = weight * (dout . v * dropout - delta)
#pragma once

#include "backend/attention/query_terms.h"
#include "cpu/attention/scores.h"

namespace seqkern::cpu::SEQKERN_ISA {

template <class Tiles>
struct GradientPanel : QueryPanel<Tiles> {
  using Real = typename Tiles::Real;

  alignas(kCacheLine) Real lse[Tiles::kPanelRows];  // -inf for rows that are not live.
  Real shift[Tiles::kPanelRows];                    // These three as in QueryTerms.
  Real log_sum[Tiles::kPanelRows];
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
  ScoreGradients(const AttentionBackwardProblem& problem, const Pattern& pattern, const MaskMap<Real>& map,
                 bool for_products, Prefetcher& ahead, WorkspaceCarver& carver)
      : problem_(problem),
        value_channels_(problem.value_dim),
        walk_(map),
        scores_(problem, for_products, ahead, carver),
        dropout_(problem, true, carver),
        keys_(problem, kKeyStream, static_cast<bool>(problem.dq), ahead, carver),
        values_(problem, kValueStream, false, ahead, carver),
        gradients_(take_dense<Real>(carver, Tiles::kTileKeys, kRows)),
        two_rows_(take_dense<Real>(carver, 2, value_channels_.padded)),
        for_products_(for_products),
        as_decoding_(pattern.is_decoding()) {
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
      panel.lse[row] = panel.is_live[row] ? number_in(problem_.lse, panel, row) : -kInfinity<Real>;
      panel.is_live[row] = panel.lse[row] != -kInfinity<Real>;
    }
    scores_.load_queries(panel, memory);
    pack_live_rows(panel, problem_.dout, panel.query, value_channels_, dout_rows);
    panel.douts_by_channel = {memory + scores_.panel_words(), kRows};
    transpose(dout_rows, panel.width, value_channels_.words, panel.douts_by_channel);
  }

  // After the rows have been refined.
  void load_terms(Panel& panel) const {
    const Refinement refinement(problem_);
    for (int64_t row = 0; row < panel.width; ++row) {
      auto terms = QueryTerms<Real>::of_empty_row();
      if (panel.is_live[row]) {
        const Real dlse = problem_.dlse ? number_in(problem_.dlse, panel, row) : 0;
        terms = refinement.terms(panel.lse[row], scores_.tile_scale(), dout_dot_out(panel, row), dlse,
                                 [&] { return refined_terms(panel, row); });
      }
      panel.shift[row] = terms.shift;
      panel.log_sum[row] = terms.log_sum;
      panel.delta[row] = terms.delta;
    }
  }

  QueryTerms<Real>& refined_terms(const Panel& panel, int64_t row) const {
    auto* all = static_cast<QueryTerms<Real>*>(problem_.refined_terms);
    return all[(panel.sequence.first_query + panel.query[row]) * problem_.q_heads + panel.head[row]];
  }

  // Other rows are zero, so that whatever they hold reaches no gradient.
  static void pack_live_rows(const Panel& panel, const ConstHeadsView& view, const int64_t* tokens,
                             Channels<Tiles> channels, Matrix<Word> target) {
    for (int64_t row = 0; row < panel.width; ++row) {
      if (panel.is_live[row]) {
        Tiles::pack_row(view, view.at(panel.sequence.q_origin, panel.head[row], tokens[row]), channels.count,
                        target[row], channels.words);
      } else {
        fill(target[row], channels.words, Word{});
      }
    }
  }

  TileWalk<Tiles>& walk() { return walk_; }

  // The keys and values of the walk's stop.
  void load_tile() {
    for (KeyTile<Tiles>* tile : {&keys_, &values_}) {
      tile->load(walk_);
      tile->clear_spoiled(walk_);
    }
  }

  // Calls body(panel, keys) for each visit to that stop, with the scores in scores(), dout . v in
  // gradients(), and the factors of dropout, if any, in dropout().
  template <class AnyPanel, class Body>
  void visit(AnyPanel* panels, Body body) {
    scores_.visit(walk_, panels, [&](AnyPanel& panel, Range keys) {
      multiply(panel, keys);
      body(panel, keys);
    });
  }

  // Within a visit, fills operands() or gradients().
  void differentiate(const Panel& panel) const {
    const int64_t keys = scores_.staircase().keys().size();
    if (factors_.data || scores_.cap_slopes().data) {
      differentiate_keys<true>(panel, keys, factors_.data);
    } else {
      differentiate_keys<false>(panel, keys, nullptr);
    }
  }

  const Operands& operands() const { return operands_; }
  Matrix<Real> gradients() const { return gradients_; }  // [key][query]
  Matrix<Real> dropout() const { return factors_; }
  const Scores<Tiles>& scores() const { return scores_; }
  KeyTile<Tiles>& keys() { return keys_; }

 private:
  void multiply(const Panel& panel, Range keys) {
    scores_.compute(panel, walk_.list(), keys_, as_decoding_);
    values_.dot(scores_.staircase(), panel.douts_by_channel, gradients_, Update::kAssign);
    factors_ = dropout_.generate(panel, walk_.list(), keys, panel.width);
  }

  static Real number_in(const ConstHeadsView& view, const Panel& panel, int64_t row) {
    return *static_cast<const Real*>(panel.row_in(view, row));
  }

  Real dout_dot_out(const Panel& panel, int64_t row) const {
    const int64_t padded = value_channels_.padded;
    read_row(problem_.dout, panel.row_in(problem_.dout, row), problem_.value_dim, two_rows_[0], padded);
    V sum{};
    // The small part comes first, so that the sum does not round it away.
    for (const ConstHeadsView* part : {&problem_.out_remainder, &problem_.out}) {
      if (!*part) continue;
      read_row(*part, panel.row_in(*part, row), problem_.value_dim, two_rows_[1], padded);
      for (int64_t channel = 0; channel < padded; channel += kWidth)
        sum = multiply_add(load(&two_rows_(0, channel)), load(&two_rows_(1, channel)), sum);
    }
    return sum_of_lanes(sum);
  }

  template <bool kHasFactors>
  [[gnu::flatten, gnu::noinline]] void differentiate_keys(const Panel& panel, int64_t keys,
                                                          const Real* dropout) const {
    const Real* scores = scores_.tile().data;
    Real* products = gradients_.data;
    const Real* slopes = scores_.cap_slopes().data;
    const V to_base2 = splat(scores_.tile_scale() * kLog2E<Real>);
    const Operands operands = operands_;  // A copy, which the stores below cannot change.
    const bool for_products = kPack == 1 || for_products_;
    for (int64_t lane = 0; lane < panel.width; lane += kPack * kWidth) {
      V shift[kPack];
      V minus_log_sum[kPack];
      V delta[kPack];
      unroll<kPack>([&](int part) {
        shift[part] = load(panel.shift + lane + part * kWidth);
        minus_log_sum[part] = -load(panel.log_sum + lane + part * kWidth);
        delta[part] = load(panel.delta + lane + part * kWidth);
      });
      const auto differentiate_square = [&](int64_t key) {
        Square weights;
        Square gradients;
        unroll<kPack * kPack>([&](int index) {
          const int row = index / kPack;
          const int part = index % kPack;
          const int64_t at = (key + row) * kRows + lane + part * kWidth;
          const V weight = weight_exp2<Tiles>(
              multiply_add(load(scores + at) - shift[part], to_base2, minus_log_sum[part]));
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
  TileWalk<Tiles> walk_;
  Scores<Tiles> scores_;
  DropoutTile<Tiles> dropout_;
  KeyTile<Tiles> keys_;
  KeyTile<Tiles> values_;
  Matrix<Real> gradients_;
  Matrix<Real> factors_;
  Matrix<Real> two_rows_;
  bool for_products_;
  bool as_decoding_;
  Operands operands_;
};

}  // namespace seqkern::cpu::SEQKERN_ISA
