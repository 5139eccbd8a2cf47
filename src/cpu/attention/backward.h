// The gradients of q, k and v, in one pass of five products per tile.
//
// As in the forward, a task takes a block of panels over the key tiles, and so owns its rows of dq. The tasks
// that share a key head form a chain (chains.h), and add to the running sums of its dk and dv.
#pragma once

#include "cpu/attention/chains.h"
#include "cpu/attention/line_gradient.h"
#include "cpu/attention/refined_rows.h"
#include "cpu/attention/result_row.h"
#include "cpu/attention/sink_gradient.h"

namespace seqkern::cpu::SEQKERN_ISA {

template <class Tiles>
class TiledBackward {
  using Word = typename Tiles::Word;
  static constexpr int64_t kPack = Tiles::kPack;
  static constexpr int64_t kRows = Tiles::kPanelRows;
  static constexpr int64_t kKeys = Tiles::kTileKeys;
  static constexpr int64_t kWidth = kLanes<Word>;

 public:
  using Real = typename Tiles::Real;

  TiledBackward(const AttentionBackwardProblem& problem, const Threads& threads, WorkspaceCarver& carver,
                const Gathering& gathering = {})
      : problem_(with_room_to_refine(problem, carver)),
        threads_(threads),
        pattern_(problem_, gathering),
        key_channels_(problem.head_dim),
        value_channels_(problem.value_dim),
        extra_tiles_(ceil_div(gathering.extra_keys.capacity, kKeys)),
        workers_(threads.workers_for(pattern_.most_tasks(kRows), pattern_.operations(5))),
        blocking_(pattern_.units(), ceil_div(pattern_.rows_per_unit(), kRows), workers_, panel_bytes(),
                  kPackingCost<Tiles>),
        mask_map_(problem_, carver),
        sink_gradient_(problem_, carver),
        distance_gradient_(problem_, LineOf::kDistanceBias, mask_map_, threads, carver),
        refining_memory_(carver),
        refined_rows_(problem_, pattern_, mask_map_, blocking_, workers_, refining_memory_),
        chains_(pattern_.sequences() / sharers(), problem.kv_heads, !problem.packing,
                tiles_for(problem.k_len), workers_, carver),
        key_sums_(take_sums(problem.dk, key_channels_, carver)),
        value_sums_(take_sums(problem.dv, value_channels_, carver)),
        mask_gradient_(problem_, mask_map_, threads, carver),
        broadcast_mask_gradient_(problem_, LineOf::kMask, mask_map_, threads, carver) {
    crew_.reserve(*this, workers_, carver);
    if (refining_memory_.size() > carver.size()) carver = refining_memory_;
  }

  void run() {
    mask_map_.forget();
    refined_rows_.run(threads_);
    const bool wants_any = wants_products() || problem_.dsinks;
    if (wants_any && chains_.deal([&](int64_t index) { return chain_of(pattern_.sequence(index)); }) > 0)
      crew_.run(*this, threads_, workers_);
    sink_gradient_.write(pattern_);
    distance_gradient_.run();
    mask_gradient_.run();
    broadcast_mask_gradient_.run();
  }

 private:
  struct Panel : GradientPanel<Tiles> {
    Matrix<Word> queries_by_row;  // Right operands of the products that sum over the queries.
    Matrix<Word> douts_by_row;
    Matrix<Real> dq_by_channel;
  };

  class Worker {
   public:
    using Scope = typename Tiles::Scope;

    Worker(const TiledBackward& job, WorkspaceCarver& carver)
        : job_(job),
          problem_(job.problem_),
          has_distant_rows_(job.pattern_.has_distant_rows()),
          key_channels_(job.key_channels_),
          value_channels_(job.value_channels_),
          gradients_(problem_, job.pattern_, job.mask_map_, true, ahead_, carver),
          panels_(carver.take<Panel>(job.blocking_.panels_per_block)),
          panel_memory_(take_dense<Word>(carver, job.blocking_.panels_per_block, gradients_.panel_words())),
          dq_memory_(take_dense<Real>(carver, job.blocking_.panels_per_block, key_channels_.padded * kRows)),
          query_rows_(take_staggered<Word>(carver, job.blocking_.panels_per_block * kRows / kPack,
                                           key_channels_.padded)),
          dout_rows_(take_staggered<Word>(carver, job.blocking_.panels_per_block * kRows / kPack,
                                          value_channels_.padded)),
          dq_rows_(take_staggered<Real>(carver, kWidth, key_channels_.padded)),
          scales_(carver.take<Real>(key_channels_.padded)),
          old_row_(carver.take<Real>(greater(key_channels_.padded, value_channels_.padded))) {
      if constexpr (kPack > 1) {
        unpaired_rows_ =
            take_staggered<Word>(carver, kRows, greater(key_channels_.words, value_channels_.words));
      }
    }

    void prepare() const {
      gradients_.prepare();
      read_scales(problem_, 1, scales_, key_channels_.padded);
    }

    void run(int64_t worker) {
      for (Link link{}; job_.chains_.claim(worker, link);) run(link);
    }

   private:
    struct Block {
      QueryRows rows;
      Range panels;
    };

    Block block_of(const Link& link) const {
      const int64_t blocks = link.length / job_.sharers();
      const QueryRows rows =
          job_.pattern_.rows_of(job_.pattern_.sequence(link.group + link.position / blocks), link.head);
      return {rows, job_.blocking_.panels_of(link.position % blocks, ceil_div(rows.count, kRows))};
    }

    void run(const Link& link) {
      const auto [rows, block] = block_of(link);
      const Sequence& sequence = rows.sequence;
      for (int64_t index = 0; index < block.size(); ++index) start(index, rows, block.begin + index);
      if (!job_.wants_products()) return;
      if (has_distant_rows_) expect_rows(link);
      const Range extra_tiles{job_.chains_.tiles() - job_.extra_tiles_, job_.chains_.tiles()};
      const KeyList band = job_.pattern_.band_of(sequence, link.head);
      pass_over(band, {0, extra_tiles.begin}, link, block.size());
      const Range unseen{extra_tiles.begin * kKeys, link.position == 0 ? band.length : 0};
      write_zeros<Real>(problem_.dk, band.origin, band.head, unseen, problem_.head_dim);
      write_zeros<Real>(problem_.dv, band.origin, band.head, unseen, problem_.value_dim);
      pass_over(job_.pattern_.extra_keys_of(sequence, link.head), extra_tiles, link, block.size());
      for (int64_t index = 0; problem_.dq && index < block.size(); ++index) write_dq(panels_[index]);
    }

    // Those that this task will write, and then those that the next one will read.
    void expect_rows(const Link& link) {
      const auto expect = [&](const auto& view, int64_t channels, const Block& block) {
        expect_panels<Tiles>(ahead_, view, channels, block.rows, block.panels);
      };
      ahead_.drop_backlog();
      if (Link next{}; job_.chains_.peek_after(link, next)) {
        const Block block = block_of(next);
        expect(problem_.q, problem_.head_dim, block);
        expect(problem_.dout, problem_.value_dim, block);
        expect(problem_.out, problem_.value_dim, block);
        expect(problem_.out_remainder, problem_.value_dim, block);
      }
      expect(problem_.dq, problem_.head_dim, block_of(link));
    }

    void expect_to_write(const KeyList& list, Range keys) {
      if (!has_distant_rows_ || list.tokens) return;
      ahead_.add_to_backlog(problem_.dk, list.origin, {list.head, list.head + 1}, keys, problem_.head_dim);
      ahead_.add_to_backlog(problem_.dv, list.origin, {list.head, list.head + 1}, keys, problem_.value_dim);
    }

    // `tiles` are the list's among those of the running sums.
    void pass_over(const KeyList& list, Range tiles, const Link& link, int64_t panels) {
      gradients_.walk().start(list, panels_, panels);
      const Range rows_of_gradients{0, list.length};
      for (int64_t number = tiles.begin; number < tiles.end; ++number) {
        const Range whole_tile{(number - tiles.begin) * kKeys, (number - tiles.begin + 1) * kKeys};
        const Range written = whole_tile.intersect(rows_of_gradients);
        const bool is_last = link.position == link.length - 1;
        bool has_stop = load_stop_in(whole_tile);
        if (is_last && has_stop) expect_to_write(list, written);

        const int64_t first_row = (link.slot * job_.chains_.tiles() + number) * kKeys;
        if (problem_.dk) key_sums_ = job_.key_sums_.from(first_row);
        if (problem_.dv) value_sums_ = job_.value_sums_.from(first_row);
        Turnstile& turnstile = job_.chains_.turnstile(link, number);
        turnstile.enter(link.ticket);
        if (link.position == 0) clear_sums(written);
        for (; has_stop; has_stop = load_stop_in(whole_tile)) {
          gradients_.visit(
              panels_, [&](const Panel& panel, Range keys) { add(panel, keys.begin - whole_tile.begin); });
          gradients_.walk().advance();
        }
        if (is_last) write_sums(list, written);
        turnstile.leave(link.ticket);
      }
    }

    // Returns false if the walk's stop is in a later tile.
    bool load_stop_in(Range tile) {
      if (gradients_.walk().is_done() || gradients_.walk().keys().begin >= tile.end) return false;
      gradients_.load_tile();
      if (problem_.dq) gradients_.keys().prepare_weighting();
      return true;
    }

    void start(int64_t index, const QueryRows& rows, int64_t panel_number) {
      Panel& panel = panels_[index];
      const Matrix<Word> douts = dout_rows_.from(index * kRows / kPack);
      const Matrix<Word> queries = query_rows_.from(index * kRows / kPack);
      const Matrix<Word> packed_douts = kPack > 1 ? unpaired_rows_ : douts;
      const Matrix<Word> packed_queries = kPack > 1 ? unpaired_rows_ : queries;
      gradients_.load_panel(panel, rows, panel_number, panel_memory_[index], packed_douts);
      gradients_.load_terms(panel);
      job_.sink_gradient_.put(panel, gradients_.scores().tile_scale());
      panel.douts_by_row = Tiles::repack_as_right(packed_douts, panel.width, value_channels_.count, douts);
      gradients_.pack_live_rows(panel, problem_.q, panel.q_row, key_channels_, packed_queries);
      panel.queries_by_row =
          Tiles::repack_as_right(packed_queries, panel.width, key_channels_.count, queries);
      panel.dq_by_channel = {dq_memory_[index], kRows};
      clear(panel.dq_by_channel, key_channels_.padded, panel.width);
    }

    // The visit's keys begin at `first_row` of the tile's sums.
    void add(const Panel& panel, int64_t first_row) {
      gradients_.differentiate(panel);
      const Staircase<Tiles>& stairs = gradients_.scores().staircase();
      const auto add_over_queries = [&](Matrix<Word> left, Matrix<Word> rows, int64_t channels,
                                        Matrix<Real> sums) {
        for (const Stair& stair : stairs) {
          const int64_t first_word = stair.lanes.begin / kPack;
          Tiles::multiply(left.from(stair.keys.begin, first_word), rows.from(first_word),
                          sums.from(first_row + stair.keys.begin),
                          {stair.keys.size(), round_up(channels, kWidth), stair.lanes.size() / kPack},
                          Update::kAdd, ahead_);
        }
      };
      const auto& [weights, gradients, gradients_by_key] = gradients_.operands();
      if (problem_.dv) add_over_queries(weights, panel.douts_by_row, problem_.value_dim, value_sums_);
      if (problem_.dk) add_over_queries(gradients, panel.queries_by_row, problem_.head_dim, key_sums_);
      if (problem_.dq) gradients_.keys().add_weighted(stairs, gradients_by_key, panel.dq_by_channel);
    }

    void clear_sums(Range tile) const {
      const int64_t keys = align_outward(tile, kKeyStep<Tiles>).size();
      if (problem_.dk) clear(key_sums_, keys, key_channels_.padded);
      if (problem_.dv) clear(value_sums_, keys, value_channels_.padded);
    }

    // An extra key's sums come after, and replace, the zeros that the band left in its rows.
    void write_sums(const KeyList& list, Range tile) const {
      const Gathering& gathering = job_.pattern_.gathering();
      for (int64_t key = tile.begin; key < tile.end; ++key) {
        const auto row_in = [&](const HeadsView& view) {
          return view.at(list.origin, list.head, list.token(key));
        };
        const int64_t row = key - tile.begin;
        if (problem_.dk)
          write(problem_.dk, row_in(problem_.dk), key_channels_, key_sums_[row], scales_,
                gathering.adds_to_dk);
        if (problem_.dv)
          write(problem_.dv, row_in(problem_.dv), value_channels_, value_sums_[row], nullptr,
                gathering.adds_to_dv);
      }
    }

    void write_dq(const Panel& panel) const {
      for (int64_t first = 0; first < panel.count; first += kWidth) {
        transpose(panel.dq_by_channel.from(0, first), problem_.head_dim, kWidth, dq_rows_);
        for (int64_t row = first; row < lesser(first + kWidth, panel.count); ++row) {
          if (!panel.is_live[row]) fill(dq_rows_[row - first], key_channels_.padded, Real{});
          write(problem_.dq, panel.row_like_q(problem_.dq, row), key_channels_, dq_rows_[row - first],
                scales_, false);
        }
      }
    }

    // The products use q and k as they are, so both of their gradients take the scales here.
    void write(const HeadsView& view, void* row, Channels<Tiles> channels, const Real* sums,
               const Real* scales, bool adds) const {
      if (adds) read_row(view, row, channels.count, old_row_, channels.padded);
      write_row<Real>(view, row, channels.count, [=, old = old_row_](int64_t channel) {
        const Vec<Real> gradient =
            scales ? load(sums + channel) * load(scales + channel) : load(sums + channel);
        return adds ? gradient + load(old + channel) : gradient;
      });
    }

    const TiledBackward& job_;
    const AttentionBackwardProblem& problem_;
    bool has_distant_rows_;
    Channels<Tiles> key_channels_;
    Channels<Tiles> value_channels_;
    Prefetcher ahead_;
    ScoreGradients<Tiles> gradients_;
    Panel* panels_;
    Matrix<Word> panel_memory_;  // A row for each panel, as in dq_memory_.
    Matrix<Real> dq_memory_;
    Matrix<Word> query_rows_;
    Matrix<Word> dout_rows_;
    Matrix<Real> dq_rows_;
    Real* scales_;
    Real* old_row_;
    Matrix<Word> unpaired_rows_;
    Matrix<Real> key_sums_;  // Of the present tile.
    Matrix<Real> value_sums_;
  };

  static AttentionBackwardProblem with_room_to_refine(AttentionBackwardProblem problem,
                                                      WorkspaceCarver& carver) {
    problem.refined_terms = carver.take<QueryTerms<Real>>(problem.total_queries(), problem.q_heads);
    return problem;
  }

  bool wants_products() const { return problem_.dq || problem_.dk || problem_.dv; }

  // A chain runs through all items when they share their keys.
  int64_t sharers() const { return problem_.batch / problem_.kv_batch; }

  int64_t tiles_for(int64_t keys) const { return ceil_div(keys, kKeys) + extra_tiles_; }

  // Keys without queries still need a task, which writes their zeros.
  ChainSize chain_of(const Sequence& sequence) const {
    if (!pattern_.serves(sequence)) return {0, 0};
    const int64_t rows = problem_.packing ? pattern_.rows(sequence) : pattern_.rows_per_unit();
    const int64_t blocks = ceil_div(rows, blocking_.panels_per_block * kRows);
    // Every task passes all tiles of the longest chain, so unused tokens must not count.
    const int64_t keys = problem_.packing ? greater(sequence.key_count, 0) : sequence.k_len;
    return {sharers() * greater(blocks, sequence.k_len > 0 ? 1 : 0), tiles_for(keys)};
  }

  Matrix<Real> take_sums(const HeadsView& gradient, Channels<Tiles> channels, WorkspaceCarver& carver) const {
    return take_staggered<Real>(carver, gradient ? chains_.room() * kKeys : 0, channels.padded);
  }

  int64_t panel_bytes() const {
    const int64_t words = 2 * (key_channels_.words + value_channels_.words) + key_channels_.padded;
    return (words + 1) * kRows * static_cast<int64_t>(sizeof(Real));
  }

  AttentionBackwardProblem problem_;
  const Threads& threads_;
  Pattern pattern_;
  Channels<Tiles> key_channels_;
  Channels<Tiles> value_channels_;
  int64_t extra_tiles_;
  int workers_;
  Blocking blocking_;
  MaskMap<Real> mask_map_;
  SinkGradient<Tiles> sink_gradient_;  // These two come before all memory that depends on Tiles.
  LineGradient<Tiles> distance_gradient_;
  WorkspaceCarver refining_memory_;  // That pass ends before the others start, and so shares their memory.
  RefinedRows<Tiles> refined_rows_;
  Chains chains_;
  Matrix<Real> key_sums_;  // [slot][key][channel]
  Matrix<Real> value_sums_;
  MaskGradient<Tiles> mask_gradient_;
  LineGradient<Tiles> broadcast_mask_gradient_;
  Crew<Worker> crew_;
};

}  // namespace seqkern::cpu::SEQKERN_ISA
