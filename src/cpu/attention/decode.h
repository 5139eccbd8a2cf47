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
  static constexpr int kVectors = 4;  // Of scores, which share the tests for each option.
  static constexpr int64_t kStep = kVectors * kWidth;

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
      const KeyList list = job_.pattern_.band_of(work.sequence, work.kv_head);
      for (damping_ = 1;; damping_ = damping_for<Real>(work.sequence)) {
        start(job_.pattern_.rows_of(work.sequence, work.kv_head), list);
        pass_over(list, job_.splits_.keys_of(work, kKeys), task + 1);
        if (damping_ != 1 || is_finite(outputs_, rows_.count, values_.padded())) break;
      }
      for (int64_t row = 0; row < rows_.count; ++row) {
        const Real sum = sum_of_lanes(sums_[row]);
        job_.splits_.put(rows_, row, work.split, outputs_[row], {references_[row], sum, sum, damping_});
      }
      job_.splits_.hand_in(rows_, work.split);
    }

   private:
    void pass_over(const KeyList& list, Range share, int64_t next_task) {
      const Range keys = list.keys_of_any(rows_.queries()).intersect(share);
      known_keys_ = {};
      Tile tile = first_tile_in(keys);
      advance(list, tile.keys);
      while (!tile.keys.empty()) {
        const Tile next = first_tile_in({tile.keys.end, keys.end});
        advance(list, next.keys);
        if (next.keys.empty() && keys.size() > 2 * kKeys) {  // Shorter tasks do not repay the look.
          job_.splits_.peek(job_.schedule_, next_task, kKeys,
                            [&](const KeyList& other, Range first) { note_next(other, first); });
        }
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
      // Each row reads a stream of its own, which are too many for the processor to notice.
      for (int64_t row = 0; problem_.distance_bias && row < rows_.count; ++row)
        distances_[row].prefetch(problem_.distance_bias, tile.keys);
      keys_.with_tile(keys, rows_.count, nullptr,
                      [&](auto rows) { dot_with_keys(queries_, rows_.count, rows, scores); });
      modify_scores(list, tile, factors.keys);
      const int64_t seen = tile.is_masked || problem_.distance_bias ? mark_seen(keys) : keys;
      if (seen == 0) return;
      exponentiate(keys, factors.values);
      values_.with_tile(keys, rows_.count, seen < keys ? is_seen_ : nullptr,
                        [&](auto rows) { add_values(scores, rows_.count, rows, outputs_); });
    }

    void advance(const KeyList& list, Range next) {
      keys_.advance();
      values_.advance();
      note_next(list, next);
    }

    [[gnu::flatten]] void note_next(const KeyList& list, Range next) {
      list.for_each_run(next, [&](Range run, KeyPlace place) {
        keys_.note_next(list, run, place);
        values_.note_next(list, run, place);
      });
    }

    // Counts the keys that some row sees. Unless that is all of them, it marks them in is_seen_.
    int64_t mark_seen(int64_t keys) {
      if (keys == kKeys) {
        auto is_hidden = load(scores_[0]) == -kInfinity<Real>;
        for (int64_t key = kWidth; key < kKeys; key += kWidth)
          is_hidden |= load(scores_[0] + key) == -kInfinity<Real>;
        if (!any(is_hidden)) return keys;
      }
      V count{};
      for (int64_t key = 0; key < keys; key += kWidth) {
        V is_seen{};
        for (int64_t row = 0; row < rows_.count; ++row)
          is_seen = load(scores_[row] + key) != -kInfinity<Real> ? splat(Real{1}) : is_seen;
        store(is_seen_ + key, is_seen);
        count += is_seen;
      }
      return static_cast<int64_t>(sum_of_lanes(count));
    }

    void start(const QueryRows& rows, const KeyList& list) {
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
        if (problem_.distance_bias)
          distances_[row] = {problem_.distance_bias, list, rows_.head[row], rows_.query[row]};
      }
    }

    // Turns the products in scores_ into scores, and raises the references to meet them.
    [[gnu::flatten, gnu::noinline]] void modify_scores(const KeyPattern& pattern, Tile tile,
                                                       const Real* factors) {
      const int64_t first = tile.keys.begin;
      const int64_t padded = round_up(tile.keys.size(), kStep);
      const Real unit = unit_of_bytes(problem_.k.dtype);
      const bool is_in_band = pattern.keys_of_all(rows_.queries()).intersect(tile.keys).size() == padded;
      for (int64_t row = 0; row < rows_.count; ++row) {
        Real copy[kKeys + kWidth];
        Real mask[kKeys];
        const Real* distances = problem_.distance_bias ? distances_[row].find(problem_.distance_bias,
                                                                              {first, first + padded}, copy)
                                                       : nullptr;
        if (tile.is_masked) read_mask_row(problem_, rows_, row, tile.keys, mask, padded);
        V highest = splat(references_[row]);
        for (int64_t start = 0; start < padded; start += kStep) {
          V scores[kVectors];
          const auto for_each = [&](auto body) {
            unroll<kVectors>([&](int index) { body(scores[index], start + index * kWidth); });
          };
          for_each([&](V& vector, int64_t key) { vector = load(scores_[row] + key); });
          if (factors)
            for_each([&](V& vector, int64_t key) { vector = vector * load(factors + key) * unit; });
          if (rules_.has_cap()) for_each([&](V& vector, int64_t /*key*/) { vector = rules_.capped(vector); });
          if (distances)
            for_each([&](V& vector, int64_t key) { vector = rules_.biased(vector, load(distances + key)); });
          if (tile.is_masked)
            for_each([&](V& vector, int64_t key) { vector = rules_.biased(vector, load(mask + key)); });
          if (!is_in_band) {
            const Range seen = pattern.keys_of(rows_.query[row]).intersect(tile.keys);
            for_each([&](V& vector, int64_t key) { vector = hide(vector, seen, first + key); });
          }
          for_each([&](V vector, int64_t key) {
            store(scores_[row] + key, vector);
            highest = max(highest, vector);
          });
        }
        const V rise = (highest - references_[row]) * kLog2E<Real>;
        if (any(rise > kReferenceSlack)) raise_reference(row, max_of_lanes(highest));
      }
    }

    // Turns scores_ into weights.
    [[gnu::flatten, gnu::noinline]] void exponentiate(int64_t keys, const Real* factors) {
      const Real unit = unit_of_bytes(problem_.k.dtype);
      const Real damping = damping_;
      for (int64_t row = 0; row < rows_.count; ++row) {
        const Real reference = references_[row];
        V sum{};
#pragma GCC unroll 2
        for (int64_t key = 0; key < keys; key += kWidth) {
          const V weights = exp2((load(scores_[row] + key) - reference) * kLog2E<Real>);
          V damped = weights * damping;
          // A hidden key's factor may be anything.
          if (factors) damped = damped == 0 ? damped : damped * load(factors + key) * unit;
          store(scores_[row] + key, damped);
          sum += weights;
        }
        sums_[row] += sum;
      }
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
    DistanceRow<Real> distances_[kDecodeRows];
    Real damping_ = 1;
    Range known_keys_;  // Those of known_cells_.
    Cells known_cells_;
    alignas(kCacheLine) Real is_seen_[kKeys];  // 1 for the keys that some row sees.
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
