// Attention's forward for many queries: blocks of panels pass over the key tiles with an online softmax.
#pragma once

#include "cpu/attention/key_splits.h"
#include "cpu/attention/online_softmax.h"
#include "cpu/shares.h"

namespace seqkern::cpu::SEQKERN_ISA {

template <class Tiles>
class TiledForward {
  using Word = typename Tiles::Word;
  static constexpr int64_t kRows = Tiles::kPanelRows;
  static constexpr int64_t kKeys = Tiles::kTileKeys;

 public:
  using Real = typename Tiles::Real;

  TiledForward(const AttentionProblem& problem, const Threads& threads, WorkspaceCarver& carver,
               const Gathering& gathering = {})
      : problem_(problem),
        threads_(threads),
        pattern_(problem, gathering),
        mask_map_(problem, carver),
        splits_(problem, pattern_, mask_map_, kRows, carver),
        workers_(threads.workers_for(pattern_.most_tasks(kRows) * splits_.most(), pattern_.operations(2))),
        blocking_(splits_.parts_at_once(), ceil_div(pattern_.rows_per_unit(), kRows), workers_, panel_bytes(),
                  kPackingCost<Tiles>),
        schedule_(pattern_, blocking_.panels_per_block * kRows, carver) {
    crew_.reserve(*this, workers_, carver);
  }

  void run() {
    mask_map_.forget();
    splits_.run(schedule_, [&](Range tasks) { crew_.run(*this, threads_, tasks); });
  }

 private:
  struct Panel : QueryPanel<Tiles> {
    OnlineSoftmax<Tiles> softmax;
    typename Tiles::Overlap overlap;
  };

  class Worker {
   public:
    using Scope = typename Tiles::Scope;

    Worker(const TiledForward& job, WorkspaceCarver& carver)
        : job_(job),
          problem_(job.problem_),
          has_distant_rows_(job.pattern_.has_distant_rows()),
          value_channels_(problem_.value_dim),
          walk_(job.mask_map_),
          scores_(problem_, false, ahead_, carver),
          dropout_(problem_, false, carver),
          keys_(problem_, kKeyStream, false, ahead_, carver),
          values_(problem_, kValueStream, true, ahead_, carver),
          panels_(carver.take<Panel>(job.blocking_.panels_per_block)),
          queries_(take_dense<Word>(carver, job.blocking_.panels_per_block, scores_.panel_words())),
          outputs_(take_dense<Real>(carver, job.blocking_.panels_per_block, value_channels_.padded * kRows)),
          output_rows_(take_staggered<Real>(carver, kLanes<Real>, value_channels_.padded)) {
      if constexpr (Tiles::kPack == 1) {
        weights_ = scores_.tile();
      } else {
        weights_ = take_dense<Word>(carver, kKeys / Tiles::kPack, kRows);
      }
    }

    void prepare() const { scores_.prepare(); }

    void run(int64_t task) {
      const Work work = job_.schedule_.work(task);
      const Range block = panels_of(work);
      next_task_ = task + 1;
      if (has_distant_rows_) expect_rows(work);
      compute(work, block, 1);
      for (int64_t number = block.begin; number < block.end; ++number) {
        // A panel is repeated alone, in the place of the first, so that its block cannot change its result.
        const Panel* panel = panels_ + (number - block.begin);
        const auto repeat_if_not_finite = [&](Real damping) {
          if (!panel->softmax.has_overflowed()) return;
          compute(work, {number, number + 1}, damping);
          panel = panels_;
        };
        // They may hide a NaN that another panel sees.
        if (problem_.mask || problem_.distance_bias) repeat_if_not_finite(1);
        repeat_if_not_finite(damping_for<Real>(work.sequence));
        finish(*panel, work.split);
      }
    }

   private:
    Range panels_of(const Work& work) const {
      return job_.blocking_.panels_of(work.block, ceil_div(job_.pattern_.rows(work.sequence), kRows));
    }

    // Those that this task will write, and then those that the next one will read.
    void expect_rows(const Work& work) {
      const auto expect = [&](const auto& view, int64_t channels, const Work& some) {
        expect_panels<Tiles>(ahead_, view, channels, job_.pattern_.rows_of(some.sequence, some.kv_head),
                             panels_of(some));
      };
      ahead_.drop_backlog();
      if (next_task_ < job_.schedule_.tasks())
        expect(problem_.q, problem_.head_dim, job_.schedule_.work(next_task_));
      if (work.split.count > 1) return;
      expect(problem_.out, problem_.value_dim, work);
      expect(problem_.out_remainder, problem_.value_dim, work);
    }

    void compute(const Work& work, Range block, Real damping) {
      damping_ = damping;
      const QueryRows rows = job_.pattern_.rows_of(work.sequence, work.kv_head);
      for (int64_t index = 0; index < block.size(); ++index) start(index, rows, block.begin + index);
      pass_over(job_.pattern_.band_of(work.sequence, work.kv_head), job_.splits_.keys_of(work, kKeys),
                block.size());
      if (work.split.index == 0)
        pass_over(job_.pattern_.extra_keys_of(work.sequence, work.kv_head), {0, INT64_MAX}, block.size());
      if (problem_.has_dropout) scale_kept_values(block.size());
    }

    // This factor comes last, since it would give every weight that is rounded to bf16 the same error.
    void scale_kept_values(int64_t panels) const {
      const auto factor = static_cast<Real>(WeightDropout(problem_.dropout).kept_scale());
      for (int64_t index = 0; index < panels; ++index) panels_[index].softmax.scale_values(factor);
    }

    void pass_over(const KeyList& list, Range share, int64_t panels) {
      for (walk_.start(list, panels_, panels, share); !walk_.is_done(); walk_.advance()) {
        keys_.load(walk_);
        values_.load(walk_);
        if (walk_.next_keys().empty() && !problem_.mask) expect_next_task();
        values_.clear_spoiled(walk_);
        values_.prepare_weighting();
        scores_.visit(walk_, panels_, [&](Panel& panel, Range keys) { attend(panel, list, keys); });
      }
    }

    void expect_next_task() {
      job_.splits_.peek(job_.schedule_, next_task_, kKeys, [&](const KeyList& list, Range keys) {
        keys_.expect(list, keys);
        values_.expect(list, keys);
      });
    }

    void start(int64_t index, const QueryRows& rows, int64_t panel_number) {
      Panel& panel = panels_[index];
      panel.assign(rows, panel_number * kRows);
      panel.width = round_up(panel.count, kLanes<Real>);
      panel.overlap = {};
      scores_.load_queries(panel, queries_[index]);
      panel.softmax.start(outputs_[index], value_channels_.padded, panel.width, scores_.tile_scale(),
                          damping_);
    }

    void attend(Panel& panel, const KeyList& list, Range keys) {
      if (!weigh_overlapped(panel, list)) {
        scores_.compute(panel, list, keys_);
        panel.softmax.weigh(scores_.tile(), keys.size(), dropout_.generate(panel, list, keys, panel.width),
                            weights_);
      }
      if (problem_.wants_exact_out()) panel.softmax.count_rounded(weights_, keys.size());
      values_.add_weighted(scores_.staircase(), weights_, panel.softmax.weighted_values());
    }

    bool weigh_overlapped(Panel& panel, const KeyList& list) {
      if constexpr (std::is_empty_v<typename Tiles::Overlap>) {
        return false;
      } else {
        return !problem_.has_dropout && damping_ == 1 &&
               panel.overlap.weigh(scores_, panel, list, keys_, panel.softmax, weights_, ahead_);
      }
    }

    void finish(const Panel& panel, Split split) const {
      for (int64_t first = 0; first < panel.count; first += kLanes<Real>) {
        transpose(panel.softmax.weighted_values().from(0, first), problem_.value_dim, kLanes<Real>,
                  output_rows_);
        for (int64_t row = first; row < lesser(first + kLanes<Real>, panel.count); ++row) {
          const Normaliser<Real> normaliser =
              panel.is_live[row] ? panel.softmax.normaliser(row) : Normaliser<Real>{};
          job_.splits_.put(panel, row, split, output_rows_[row - first], normaliser);
        }
      }
      job_.splits_.hand_in(panel, split);
    }

    const TiledForward& job_;
    const AttentionProblem& problem_;
    bool has_distant_rows_;
    Channels<Tiles> value_channels_;
    Prefetcher ahead_;
    TileWalk<Tiles> walk_;
    Scores<Tiles> scores_;
    DropoutTile<Tiles> dropout_;
    KeyTile<Tiles> keys_;
    KeyTile<Tiles> values_;
    Panel* panels_;
    Matrix<Word> queries_;  // A row for each panel, as in outputs_.
    Matrix<Real> outputs_;
    Matrix<Real> output_rows_;
    Matrix<Word> weights_;
    Real damping_ = 1;
    int64_t next_task_ = 0;
  };

  int64_t panel_bytes() const {
    return (problem_.head_dim / Tiles::kPack + problem_.value_dim + 1) * kRows *
           static_cast<int64_t>(sizeof(Real));
  }

  const AttentionProblem& problem_;
  const Threads& threads_;
  Pattern pattern_;
  MaskMap<Real> mask_map_;
  KeySplits<Real> splits_;
  int workers_;
  Blocking blocking_;
  Schedule schedule_;
  StretchCrew<Worker> crew_;
};

}  // namespace seqkern::cpu::SEQKERN_ISA
