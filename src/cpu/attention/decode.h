// Attention's forward for a few queries per key head, as in decoding.
//
// Too few queries to fill the lanes, and too little arithmetic to pay for packing: here lanes run along the
// channels, and keys and values are read once, in place, for all the heads of a group.
#pragma once

#include "cpu/attention/decode_products.h"
#include "cpu/attention/key_splits.h"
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
        splits_(problem, pattern_, kDecodeRows, carver),
        schedule_(pattern_, kDecodeRows, carver) {
    // Reading a key's numbers takes about as long as multiplying them with four more rows.
    const auto rows = static_cast<double>(pattern_.rows_per_unit());
    const int64_t tasks = pattern_.most_tasks(kDecodeRows) * splits_.most();
    crew_.reserve(*this, threads.workers_for(tasks, pattern_.operations(2) * (rows + 4) / rows), carver);
  }

  void run() {
    splits_.run(schedule_, [&](Range tasks) { crew_.run(*this, threads_, tasks); });
  }

 private:
  // Keys or values, a tile at a time: in place where their rows are whole vectors, and otherwise as a padded
  // copy.
  class Source {
   public:
    Source(const ConstHeadsView& view, int64_t channels, bool may_skip, WorkspaceCarver& carver)
        : view_(view),
          channels_(channels),
          in_place_(view.channel_stride == 1 && channels % kWidth == 0),
          copy_(take_staggered<Real>(carver, in_place_ && !may_skip ? 0 : kKeys, padded())) {}

    int64_t padded() const { return round_up(channels_, kWidth); }

    // Makes the next tile the present one. The rows of the new next tile are then noted, a run at a time.
    void advance() {
      present_ = 1 - present_;
      next_keys_ = 0;
    }

    void note_next(const KeyList& list, Range run, KeyPlace place) {
      rows_[1 - present_].set(run, list.row_in(view_, place), view_.token_stride * view_.element_size);
      next_keys_ = run.end;
    }

    // Calls body(a StreamedTile) for the present tile. Unless `is_seen` is null, the keys for which it is 0
    // count as zero.
    template <class Body>
    void with_tile(int64_t keys, int64_t query_rows, const Real* is_seen, Body body) {
      TileRows& rows = rows_[present_];
      rows.pad(keys);
      NextTile next;
      if (next_keys_ > 0) {
        rows_[1 - present_].pad(next_keys_);
        next = {view_, rows_[1 - present_], channels_, query_rows};
      }
      if (in_place_ && !is_seen) {
        return with_stored_type<Real>(view_.dtype, [&]<class Stored>(Stored) {
          body(StreamedTile<Stored>{rows, keys, channels_, next});
        });
      }
      for (int64_t key = 0; key < keys; ++key)
        read_row(view_, rows[key], is_seen && is_seen[key] == 0 ? 0 : channels_, copy_[key], padded());
      rows.set({0, keys}, copy_.data, copy_.pitch * static_cast<int64_t>(sizeof(Real)));
      rows.pad(keys);
      body(StreamedTile<Real>{rows, keys, padded(), next});
    }

   private:
    const ConstHeadsView& view_;
    int64_t channels_;
    bool in_place_;
    Matrix<Real> copy_;
    int64_t next_keys_ = 0;
    int present_ = 0;
    TileRows rows_[2];
  };

  class Worker {
   public:
    struct Scope {};

    Worker(const Decode& job, WorkspaceCarver& carver)
        : job_(job),
          problem_(job.problem_),
          rules_(problem_, 1),
          keys_(problem_.k, problem_.head_dim, false, carver),
          values_(problem_.v, problem_.value_dim, static_cast<bool>(problem_.mask), carver),
          scales_(carver.take<Real>(keys_.padded())),
          queries_(take_dense<Real>(carver, kDecodeRows, keys_.padded())),
          outputs_(take_dense<Real>(carver, kDecodeRows, values_.padded())) {}

    void prepare() const { read_scales(problem_, 1, scales_, keys_.padded()); }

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
      const Matrix<Real> scores{scores_[0], kKeys};
      const Range all = list.keys_of_any(rows_.queries());
      const Range keys = all.intersect(share);
      // Unless other heads come first, this thread is likely to go on with the next split.
      const int64_t end_of_reading = job_.pattern_.has_heads_side_by_side() ? keys.end : all.end;
      advance(list, {keys.begin, lesser(keys.begin + kKeys, keys.end)});
      for (int64_t first = keys.begin; first < keys.end; first += kKeys) {
        const Range tile{first, lesser(first + kKeys, keys.end)};
        advance(list, {tile.end, lesser(tile.end + kKeys, end_of_reading)});
        keys_.with_tile(tile.size(), rows_.count, nullptr,
                        [&](auto rows) { dot_with_keys(queries_, rows_.count, rows, scores); });
        if (problem_.mask) fill(is_seen_, kKeys, Real{});
        for (int64_t row = 0; row < rows_.count; ++row) weigh(row, list, tile);
        const int64_t seen = problem_.mask ? count_seen() : tile.size();
        if (seen == 0) continue;
        values_.with_tile(tile.size(), rows_.count, seen < tile.size() ? is_seen_ : nullptr,
                          [&](auto rows) { add_values(scores, rows_.count, rows, outputs_); });
      }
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
    [[gnu::flatten]] void weigh(int64_t row, const KeyPattern& pattern, Range tile) {
      Real* scores = scores_[row];
      const int64_t padded = round_up(tile.size(), kWidth);
      Real bias[kKeys];
      if (problem_.mask)
        read_row(problem_.mask, rows_.row_in(problem_.mask, row, tile.begin), tile.size(), bias, padded);
      const Range seen = pattern.keys_of(rows_.query[row]).intersect(tile);
      V highest = splat(references_[row]);
      for (int64_t key = 0; key < padded; key += kWidth) {
        V vector = load(scores + key);
        if (rules_.has_cap()) vector = rules_.capped(vector);
        if (problem_.mask) vector = rules_.biased(vector, load(bias + key));
        if (seen.size() != padded) vector = hide(vector, seen, tile.begin + key);
        store(scores + key, vector);
        if (problem_.mask)
          store(is_seen_ + key, vector != -kInfinity<Real> ? splat(Real{1}) : load(is_seen_ + key));
        highest = max(highest, vector);
      }
      const V rise = (highest - references_[row]) * kLog2E<Real>;
      if (any(rise > kReferenceSlack)) raise_reference(row, max_of_lanes(highest));
      V sum{};
      for (int64_t key = 0; key < padded; key += kWidth) {
        const V weights = exp2((load(scores + key) - references_[row]) * kLog2E<Real>);
        store(scores + key, weights * damping_);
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
    Source keys_;
    Source values_;
    Real* scales_;
    Matrix<Real> queries_;
    Matrix<Real> outputs_;
    RowSet<kDecodeRows> rows_;
    Real references_[kDecodeRows];
    V sums_[kDecodeRows];
    Real damping_ = 1;
    alignas(kCacheLine) Real is_seen_[kKeys];  // Under a mask: 1 for the tile's keys that some row sees.
    alignas(kCacheLine) Real scores_[kDecodeRows][kKeys];
  };

  const AttentionProblem& problem_;
  const Threads& threads_;
  Pattern pattern_;
  KeySplits<Real> splits_;
  Schedule schedule_;
  StretchCrew<Worker> crew_;
};

}  // namespace seqkern::cpu::SEQKERN_ISA
