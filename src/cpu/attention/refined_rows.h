// The pass that refines the terms of some rows (backend/attention/query_terms.h), before the backward.
#pragma once

#include "cpu/attention/schedule.h"
#include "cpu/attention/score_gradients.h"
#include "cpu/job.h"

namespace seqkern::cpu::SEQKERN_ISA {

template <class Tiles>
class RefinedRows {
  using Real = typename Tiles::Real;
  using Word = typename Tiles::Word;
  using V = Vec<Real>;
  static constexpr int64_t kRows = Tiles::kPanelRows;

 public:
  RefinedRows(const AttentionBackwardProblem& problem, const Pattern& pattern, const MaskMap<Real>& map,
              const Blocking& blocking, int workers, WorkspaceCarver& carver)
      : problem_(problem),
        pattern_(pattern),
        map_(map),
        blocking_(blocking),
        refinement_(problem),
        schedule_(pattern, blocking.panels_per_block * kRows, carver) {
    crew_.reserve(*this, workers, carver);
  }

  void run(const Threads& threads) {
    if (has_any()) crew_.run(*this, threads, schedule_.deal([](const Sequence& /*sequence*/) { return 1; }));
  }

 private:
  // An online softmax, whose one value is the gradient of the weight.
  struct Panel : GradientPanel<Tiles> {
    alignas(kCacheLine) Real maxima[kRows];
    Real sums[kRows];
    Real weighted_gradients[kRows];
  };

  class Worker {
   public:
    using Scope = typename Tiles::Scope;

    Worker(const RefinedRows& job, WorkspaceCarver& carver)
        : job_(job),
          products_(job.problem_, job.pattern_, job.map_, false, ahead_, carver),
          panels_(carver.take<Panel>(job.blocking_.panels_per_block)),
          panel_memory_(take_dense<Word>(carver, job.blocking_.panels_per_block, products_.panel_words())),
          dout_rows_(take_staggered<Word>(carver, kRows, Channels<Tiles>(job.problem_.value_dim).words)) {}

    void prepare() const { products_.prepare(); }

    void run(int64_t task) {
      const Work work = job_.schedule_.work(task);
      const QueryRows rows = job_.pattern_.rows_of(work.sequence, work.kv_head);
      const Range block = job_.blocking_.panels_of(work.block, ceil_div(rows.count, kRows));
      count_ = 0;
      for (int64_t number = block.begin; number < block.end; ++number) start(rows, number);
      if (count_ == 0) return;
      pass_over(job_.pattern_.band_of(work.sequence, work.kv_head));
      pass_over(job_.pattern_.extra_keys_of(work.sequence, work.kv_head));
      for (int64_t index = 0; index < count_; ++index) finish(panels_[index]);
    }

   private:
    // Keeps the panel only if it has a row to refine.
    void start(const QueryRows& rows, int64_t number) {
      Panel& panel = panels_[count_];
      products_.load_panel(panel, rows, number, panel_memory_[count_], dout_rows_);
      fill(panel.maxima, panel.width, -kLargest<Real>);
      fill(panel.sums, panel.width, Real{});
      fill(panel.weighted_gradients, panel.width, Real{});
      bool is_wanted = false;
      for (int64_t row = 0; row < panel.count; ++row) is_wanted |= job_.refinement_.refines(panel.lse[row]);
      if (is_wanted) ++count_;
    }

    void pass_over(const KeyList& list) {
      TileWalk<Tiles>& walk = products_.walk();
      for (walk.start(list, panels_, count_); !walk.is_done(); walk.advance()) {
        products_.load_tile();
        products_.visit(panels_, [&](Panel& panel, Range keys) {
          for (int64_t lane = 0; lane < panel.width; lane += kLanes<Real>) add(panel, keys.size(), lane);
        });
      }
    }

    [[gnu::flatten]] void add(Panel& panel, int64_t keys, int64_t lane) const {
      const Matrix<Real> scores = products_.scores().tile();
      const Matrix<Real> gradients = products_.gradients();
      const Matrix<Real> dropout = products_.dropout();
      const Real to_base2 = products_.scores().tile_scale() * kLog2E<Real>;
      V maximum = load(panel.maxima + lane);
      for (int64_t key = 0; key < keys; ++key) maximum = max(maximum, load(&scores(key, lane)));
      V sum{};
      V weighted{};
      for (int64_t key = 0; key < keys; ++key) {
        const V weight = weight_exp2<Tiles>((load(&scores(key, lane)) - maximum) * to_base2);
        const V gradient = load(&gradients(key, lane));
        sum += weight;
        weighted =
            multiply_add(weight, dropout.data ? gradient * load(&dropout(key, lane)) : gradient, weighted);
      }
      const V decay = exp2((load(panel.maxima + lane) - maximum) * to_base2);
      store(panel.maxima + lane, maximum);
      store(panel.sums + lane, multiply_add(load(panel.sums + lane), decay, sum));
      store(panel.weighted_gradients + lane,
            multiply_add(load(panel.weighted_gradients + lane), decay, weighted));
    }

    void finish(const Panel& panel) const {
      for (int64_t row = 0; row < panel.count; ++row) {
        const Real sum = panel.sums[row];
        const RowTotals<Real> totals{sum == 0 ? -kInfinity<Real> : panel.maxima[row],
                                     static_cast<Real>(__builtin_log2(sum)),
                                     panel.weighted_gradients[row] / sum};
        const Real unit = products_.scores().tile_scale();
        products_.refined_terms(panel, row) = job_.refinement_.refined(
            panel.lse[row], totals.with_sink(sink_of<Real>(job_.problem_, panel, row), unit), unit);
      }
    }

    const RefinedRows& job_;
    Prefetcher ahead_;
    ScoreGradients<Tiles> products_;
    Panel* panels_;
    int64_t count_ = 0;
    Matrix<Word> panel_memory_;
    Matrix<Word> dout_rows_;
  };

  bool has_any() const {
    for (int64_t index = 0; index < pattern_.sequences(); ++index) {
      const Sequence sequence = pattern_.sequence(index);
      for (int64_t head = 0; pattern_.serves(sequence) && head < problem_.q_heads; ++head) {
        const auto* lse = static_cast<const Real*>(problem_.lse.at(sequence.q_origin, head, 0));
        for (int64_t query = 0; query < sequence.q_len; ++query) {
          if (refinement_.refines(lse[query * problem_.lse.token_stride])) return true;
        }
      }
    }
    return false;
  }

  const AttentionBackwardProblem& problem_;
  const Pattern& pattern_;
  const MaskMap<Real>& map_;
  const Blocking& blocking_;
  Refinement refinement_;
  Schedule schedule_;
  Crew<Worker> crew_;
};

}  // namespace seqkern::cpu::SEQKERN_ISA
