// Attention's forward for a few queries per key head, as in decoding.
//
// Too few queries to fill the lanes, and too little arithmetic to pay for packing: here lanes run along the
// channels, and keys and values are read once, in place, for all the heads of a group.
#pragma once

#include "cpu/attention/distance_tile.h"
#include "cpu/attention/key_splits.h"
#include "cpu/attention/mask_tile.h"
#include "cpu/attention/streamed_rows.h"
#include "cpu/shares.h"

namespace seqkern::cpu::SEQKERN_ISA {

template <class Real>
class Decode {
  using V = Vec<Real>;
  static constexpr int64_t kWidth = kLanes<Real>;
  static constexpr int64_t kKeys = kDecodeKeys;

 public:
  Decode(const AttentionProblem& problem, const Threads& threads, WorkspaceCarver& carver)
      : problem_(problem),
        threads_(threads),
        pattern_(problem),
        mask_map_(problem, carver),
        splits_(problem, pattern_, mask_map_, kDecodeRows, carver),
        schedule_(pattern_, kDecodeRows, carver) {
    // Reading a key's numbers takes about as long as multiplying them with four more rows.
    const auto rows = static_cast<double>(pattern_.rows_per_unit());
    const int64_t tasks = pattern_.most_tasks(kDecodeRows) * splits_.most();
    crew_.reserve(*this, threads.workers_for(tasks, pattern_.operations(2) * (rows + 4) / rows), carver);
  }

  void run() {
    mask_map_.forget();
    splits_.run(schedule_, [&](Range tasks) { crew_.run(*this, threads_, tasks); });
  }

 private:
  struct Tile {
    Range keys = {};
    bool is_masked = false;
  };

  // Of a tile's keys and values, or null unless they have 8 bits.
  struct Factors {
    const Real* keys = nullptr;
    const Real* values = nullptr;
  };

  class Worker {
   public:
    struct Scope {};

    Worker(const Decode& job, WorkspaceCarver& carver)
        : job_(job),
          problem_(job.problem_),
          rules_(problem_, 1),
          keys_(problem_.k, problem_.k_scale, problem_.head_dim, carver),
          values_(problem_.v, problem_.v_scale, problem_.value_dim, carver),
          scales_(carver.take<Real>(keys_.padded())),
          queries_(take_dense<Real>(carver, kDecodeRows, keys_.padded())),
          outputs_(take_dense<Real>(carver, kDecodeRows, values_.padded())) {}

    void prepare() {
      read_scales(problem_, 1, scales_, keys_.padded());
      keys_.prepare();
      values_.prepare();
    }

    void run(int64_t task) {
      const Work work = job_.schedule_.work(task);
      for (damping_ = 1;; damping_ = damping_for<Real>(work.sequence)) {
        start(job_.pattern_.rows_of(work.sequence, work.kv_head));
        pass_over(job_.pattern_.band_of(work.sequence, work.kv_head), job_.splits_.keys_of(work, kKeys));
        if (damping_ != 1 || is_finite(outputs_, rows_.count, values_.padded())) break;
      }
      for (int64_t row = 0; row < rows_.count; ++row) {
        const Real sum = sum_of_lanes(sums_[row]);
        job_.splits_.put(rows_, row, work.split, outputs_[row], {references_[row], sum, sum, damping_});
      }
      job_.splits_.hand_in(rows_, work.split);
    }

   private:
    void pass_over(const KeyList& list, Range share) {
      const Range all = list.keys_of_any(rows_.queries());
      const Range keys = all.intersect(share);
      // Unless other heads come first, this thread is likely to go on with the next split.
      const int64_t end_of_reading =
          job_.pattern_.has_heads_side_by_side() ? keys.end : job_.splits_.visible_keys(rows_.sequence).end;
      known_keys_ = {};
      Tile tile = first_tile_in(keys);
      advance(list, tile.keys);
      while (!tile.keys.empty()) {
        const Tile next = first_tile_in({tile.keys.end, keys.end});
        advance(list,
                next.keys.empty() ? Range{keys.end, lesser(keys.end + kKeys, end_of_reading)} : next.keys);
        attend(list, tile);
        tile = next;
      }
    }

    // Passes over the tiles that the mask hides.
    Tile first_tile_in(Range keys) {
      if (!problem_.mask) return {{keys.begin, lesser(keys.begin + kKeys, keys.end)}};
      for (int64_t first = keys.begin; first < keys.end; first += kKeys) {
        const Range tile{first, lesser(first + kKeys, keys.end)};
        if (!known_keys_.contains(tile)) {
          known_keys_ = {first, lesser(first + MaskMap<Real>::kMostKeys, keys.end)};
          known_cells_ = job_.mask_map_.cells(rows_.sequence.index, rows_.heads, rows_.queries(), known_keys_,
                                              round_down(first, kStripKeys));
        }
        const uint64_t bits = known_cells_.bits_of(tile);
        if ((known_cells_.shown & bits) != 0) return {tile, (known_cells_.altered & bits) != 0};
      }
      return {};
    }

    void attend(const KeyList& list, Tile tile) {
      const Matrix<Real> scores{scores_[0], kKeys};
      const int64_t keys = tile.keys.size();
      const Factors factors =
          problem_.has_8_bit_keys() ? Factors{keys_.factors(), values_.factors()} : Factors{};
      keys_.with_tile(keys, rows_.count, nullptr,
                      [&](auto rows) { dot_with_keys(queries_, rows_.count, rows, scores); });
      const bool may_hide = tile.is_masked || problem_.distance_bias;
      if (may_hide) fill(is_seen_, kKeys, Real{});
      for (int64_t row = 0; row < rows_.count; ++row) weigh(row, list, tile, factors);
      const int64_t seen = may_hide ? count_seen() : keys;
      if (seen == 0) return;
      values_.with_tile(keys, rows_.count, seen < keys ? is_seen_ : nullptr,
                        [&](auto rows) { add_values(scores, rows_.count, rows, outputs_); });
    }

    [[gnu::flatten]] void advance(const KeyList& list, Range next) {
      keys_.advance();
      values_.advance();
      list.for_each_run(next, [&](Range run, KeyPlace place) {
        keys_.note_next(list, run, place);
        values_.note_next(list, run, place);
      });
    }

    int64_t count_seen() const {
      V count{};
      for (int64_t key = 0; key < kKeys; key += kWidth) count += load(is_seen_ + key);
      return static_cast<int64_t>(sum_of_lanes(count));
    }

    void start(const QueryRows& rows) {
      rows_.assign(rows, 0);
      clear(outputs_, rows_.count, values_.padded());
      for (int64_t row = 0; row < rows_.count; ++row) {
        Real* query = queries_[row];
        read_row(problem_.q, rows_.row_in(problem_.q, row), problem_.head_dim, query, keys_.padded());
        for (int64_t channel = 0; channel < keys_.padded(); channel += kWidth) {
          store(query + channel, load(query + channel) * load(scales_ + channel));
        }
        references_[row] = -kLargest<Real>;
        sums_[row] = V{};
      }
    }

    // Turns a row of scores_ into weights.
    [[gnu::flatten]] void weigh(int64_t row, const KeyPattern& pattern, Tile tile, Factors factors) {
      Real* scores = scores_[row];
      const int64_t first = tile.keys.begin;
      const int64_t padded = round_up(tile.keys.size(), kWidth);
      const bool has_distances = static_cast<bool>(problem_.distance_bias);
      const Real unit = unit_of_bytes(problem_.k.dtype);
      Real distances[kKeys + kWidth];
      Real mask[kKeys];
      if (has_distances) {
        read_distances(problem_.distance_bias, pattern, rows_.head[row], rows_.query[row],
                       {first, first + padded}, distances);
      }
      if (tile.is_masked) read_mask_row(problem_, rows_, row, tile.keys, mask, padded);
      const Range seen = pattern.keys_of(rows_.query[row]).intersect(tile.keys);
      V highest = splat(references_[row]);
      for (int64_t key = 0; key < padded; key += kWidth) {
        V vector = load(scores + key);
        if (factors.keys) vector = vector * load(factors.keys + key) * unit;
        if (rules_.has_cap()) vector = rules_.capped(vector);
        if (has_distances) vector = rules_.biased(vector, load(distances + key));
        if (tile.is_masked) vector = rules_.biased(vector, load(mask + key));
        if (seen.size() != padded) vector = hide(vector, seen, first + key);
        store(scores + key, vector);
        if (has_distances || tile.is_masked)
          store(is_seen_ + key, vector != -kInfinity<Real> ? splat(Real{1}) : load(is_seen_ + key));
        highest = max(highest, vector);
      }
      const V rise = (highest - references_[row]) * kLog2E<Real>;
      if (any(rise > kReferenceSlack)) raise_reference(row, max_of_lanes(highest));
      V sum{};
      for (int64_t key = 0; key < padded; key += kWidth) {
        const V weights = exp2((load(scores + key) - references_[row]) * kLog2E<Real>);
        V damped = weights * damping_;
        // A hidden key's factor may be anything.
        if (factors.values) damped = damped == 0 ? damped : damped * load(factors.values + key) * unit;
        store(scores + key, damped);
        sum += weights;
      }
      sums_[row] += sum;
    }

    static V hide(V scores, Range seen, int64_t first_key) {
      const auto lane_of = [&](int64_t key) {
        return static_cast<Real>(clamped(key - first_key, 0, kWidth));
      };
      const V lanes = lane_numbers<Real>();
      const auto is_seen = (lanes >= lane_of(seen.begin)) & (lanes < lane_of(seen.end));
      return is_seen ? scores : splat(-kInfinity<Real>);
    }

    void raise_reference(int64_t row, Real maximum) {
      const V factor = exp2(splat((references_[row] - maximum) * kLog2E<Real>));
      references_[row] = maximum;
      sums_[row] *= factor;
      for (int64_t channel = 0; channel < values_.padded(); channel += kWidth) {
        store(&outputs_(row, channel), load(&outputs_(row, channel)) * factor);
      }
    }

    const Decode& job_;
    const AttentionProblem& problem_;
    ScoreRules<Real> rules_;
    StreamedRows<Real> keys_;
    StreamedRows<Real> values_;
    Real* scales_;
    Matrix<Real> queries_;
    Matrix<Real> outputs_;
    RowSet<kDecodeRows> rows_;
    Real references_[kDecodeRows];
    V sums_[kDecodeRows];
    Real damping_ = 1;
    Range known_keys_;  // Those of known_cells_.
    Cells known_cells_;
    alignas(kCacheLine) Real is_seen_[kKeys];  // Where may_hide: 1 for the keys that some row sees.
    alignas(kCacheLine) Real scores_[kDecodeRows][kKeys];
  };

  const AttentionProblem& problem_;
  const Threads& threads_;
  Pattern pattern_;
  MaskMap<Real> mask_map_;
  KeySplits<Real> splits_;
  Schedule schedule_;
  StretchCrew<Worker> crew_;
};

}  // namespace seqkern::cpu::SEQKERN_ISA
