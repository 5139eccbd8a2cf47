// The gradient of an additive mask.
//
// A broadcast mask sums over items and heads that the main pass gives to different threads, so it has a pass
// of its own. A task owns one tile of the gradient, and visits everything that is summed into it in a fixed
// order.
#pragma once

#include "cpu/attention/score_gradients.h"
#include "cpu/job.h"

namespace seqkern::cpu::SEQKERN_ISA {

template <class Tiles>
class MaskGradient {
  using Real = typename Tiles::Real;
  using Word = typename Tiles::Word;
  static constexpr int64_t kRows = Tiles::kPanelRows;
  static constexpr int64_t kKeys = Tiles::kTileKeys;
  static constexpr int64_t kWidth = kLanes<Real>;

 public:
  MaskGradient(const AttentionBackwardProblem& problem, const Threads& threads, WorkspaceCarver& carver)
      : problem_(problem),
        threads_(threads),
        items_{problem.batch, problem.dmask.batch_stride == 0},
        heads_{problem.q_heads, problem.dmask.head_stride == 0},
        panels_{ceil_div(problem.q_len, kRows), problem.dmask.token_stride == 0},
        tiles_{ceil_div(problem.k_len, kKeys), problem.dmask.channel_stride == 0} {
    if (problem.dmask)
      crew_.reserve(*this, threads.workers_for(tasks(), Pattern(problem).operations(2)), carver);
  }

  void run() const {
    if (problem_.dmask) crew_.run(*this, threads_, tasks());
  }

 private:
  struct Axis {
    int64_t size;
    bool is_summed;

    int64_t tasks() const { return is_summed ? 1 : size; }

    // Takes this axis's digit off a task's number.
    Range take(int64_t& task) const {
      const int64_t index = task % tasks();
      task /= tasks();
      return {index, is_summed ? size : index + 1};
    }
  };

  class Worker {
   public:
    using Scope = typename Tiles::Scope;

    Worker(const MaskGradient& job, WorkspaceCarver& carver)
        : job_(job),
          problem_(job.problem_),
          gradients_(problem_, Pattern(problem_), false, ahead_, carver),
          panel_memory_(carver.take<Word>(gradients_.panel_words())),
          dout_rows_(take_staggered<Word>(carver, kRows, Channels<Tiles>(problem_.value_dim).words)),
          sums_(take_dense<Real>(carver, kKeys, kRows)),
          rows_(take_dense<Real>(carver, kRows, kKeys)) {}

    void prepare() const { gradients_.prepare(); }

    void run(int64_t task) {
      const Range tiles = job_.tiles_.take(task);
      const Range panels = job_.panels_.take(task);
      const Range heads = job_.heads_.take(task);
      const Range items = job_.items_.take(task);
      clear(sums_, kKeys, kRows);
      for (int64_t item = items.begin; item < items.end; ++item) {
        for (int64_t head = heads.begin; head < heads.end; ++head) {
          for (int64_t panel = panels.begin; panel < panels.end; ++panel) add_panel(item, head, panel, tiles);
        }
      }
      write(items.begin, heads.begin, panels.begin * kRows, tiles.begin * kKeys);
    }

   private:
    void add_panel(int64_t item, int64_t head, int64_t number, Range tiles) {
      const Sequence sequence = problem_.sequence(item);
      const KeyList band = Pattern(problem_).band_of(sequence, head / problem_.group_size());
      const Range queries{number * kRows, lesser((number + 1) * kRows, problem_.q_len)};
      const Range keys =
          computed_keys<Tiles>(band, queries).intersect({tiles.begin * kKeys, tiles.end * kKeys});
      if (keys.empty()) return;
      const QueryRows rows{.sequence = sequence, .first_head = head, .heads = 1, .count = problem_.q_len};
      gradients_.load_panel(panel_, rows, number, panel_memory_, dout_rows_);
      gradients_.load_terms(panel_);
      for (int64_t first = round_down(keys.begin, kKeys); first < keys.end; first += kKeys) {
        const Range tile = keys.intersect({first, first + kKeys});
        gradients_.load_tile(band, tile, queries);
        if (!gradients_.compute(panel_, band, tile)) continue;
        for (int64_t key = tile.begin; key < tile.end; ++key) {
          add(gradients_.gradients()[key - tile.begin], sums_[job_.tiles_.is_summed ? 0 : key - first],
              panel_.width);
        }
      }
    }

    static void add(const Real* source, Real* target, int64_t count) {
      for (int64_t lane = 0; lane < count; lane += kWidth)
        store(target + lane, load(target + lane) + load(source + lane));
    }

    void write(int64_t item, int64_t head, int64_t first_query, int64_t first_key) const {
      transpose(sums_, kKeys, kRows, rows_);
      for (int64_t row = 1; job_.panels_.is_summed && row < kRows; ++row) add(rows_[row], rows_[0], kKeys);
      const int64_t queries = job_.panels_.is_summed ? 1 : lesser(kRows, problem_.q_len - first_query);
      const int64_t keys = job_.tiles_.is_summed ? 1 : lesser(kKeys, problem_.k_len - first_key);
      for (int64_t row = 0; row < queries; ++row) {
        write_row<Real>(problem_.dmask, problem_.dmask.at(item, head, first_query + row, first_key), keys,
                        [&](int64_t key) { return load(&rows_(row, key)); });
      }
    }

    const MaskGradient& job_;
    const AttentionBackwardProblem& problem_;
    Prefetcher ahead_;
    ScoreGradients<Tiles> gradients_;
    Word* panel_memory_;
    Matrix<Word> dout_rows_;
    Matrix<Real> sums_;  // [key][query]
    Matrix<Real> rows_;  // [query][key]
    GradientPanel<Tiles> panel_;
  };

  int64_t tasks() const { return items_.tasks() * heads_.tasks() * panels_.tasks() * tiles_.tasks(); }

  const AttentionBackwardProblem& problem_;
  const Threads& threads_;
  Axis items_;
  Axis heads_;
  Axis panels_;
  Axis tiles_;
  Crew<Worker> crew_;
};

}  // namespace seqkern::cpu::SEQKERN_ISA
