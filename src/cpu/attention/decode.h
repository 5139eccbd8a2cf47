// Attention's forward for a few queries per key head, as in decoding.
//
// Too few queries to fill the lanes, and too little arithmetic to pay for packing: here lanes run along the
// channels, and keys and values are read once, in place, for all the heads of a group. Where key heads lie
// side by side, a thread takes several abreast, a tile at a time, and so reads memory in its order.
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
        schedule_(pattern_, kDecodeRows, carver),
        most_abreast_(most_abreast()) {
    // Reading a key's numbers takes about as long as multiplying them with four more rows.
    const auto rows = static_cast<double>(pattern_.rows_per_unit());
    const int64_t tasks = pattern_.most_tasks(kDecodeRows) * splits_.most();
    crew_.reserve(*this, threads.workers_for(tasks, pattern_.operations(2) * (rows + 4) / rows), carver);
  }

  void run() {
    mask_map_.forget();
    splits_.run(schedule_, [&](Range tasks) {
      abreast_ = abreast_for(tasks.size());
      crew_.run(*this, threads_, {tasks.begin / abreast_, tasks.end / abreast_});
    });
  }

 private:
  // Two tiles each of keys and values then take half a megabyte. A mask may hide other tiles from each head.
  int64_t most_abreast() const {
    constexpr int64_t kMostBytes = 2048;
    const bool has_no_gaps =
        problem_.k.head_stride == problem_.head_dim && problem_.v.head_stride == problem_.value_dim;
    if (!has_no_gaps || !pattern_.has_heads_side_by_side() || problem_.mask) return 1;
    const int64_t row_bytes = greater(problem_.head_dim, problem_.value_dim) * problem_.k.element_size;
    const int64_t that_fit = kMostBytes / greater(row_bytes, 2 * kCacheLine);
    // A part of each key's heads fills only some of the cache's sets.
    return problem_.kv_heads <= that_fit ? problem_.kv_heads : greater(that_fit / 2, 1);
  }

  // It changes no bits. Each worker keeps a few tasks, also where one sequence's 64 are most of the work.
  int64_t abreast_for(int64_t tasks) const {
    int64_t count = clamped(lesser(tasks / 4, 32) / crew_.size(), 1, most_abreast_);
    while (problem_.kv_heads % count != 0) --count;
    return count;
  }

  // The online softmax of the rows that share a key head.
  struct Group {
    RowSet<kDecodeRows> rows;
    Matrix<Real> queries;
    Matrix<Real> outputs;
    Real references[kDecodeRows];
    V sums[kDecodeRows];
    DistanceStream<Real, kKeys> distances[kDecodeRows];
  };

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
          groups_(carver.take<Group>(job.most_abreast_)),
          queries_(take_dense<Real>(carver, job.most_abreast_ * kDecodeRows, keys_.padded())),
          outputs_(take_dense<Real>(carver, job.most_abreast_ * kDecodeRows, values_.padded())) {}

    void prepare() {
      read_scales(problem_, 1, scales_, keys_.padded());
      keys_.prepare();
      values_.prepare();
    }

    void run(int64_t number) {
      const int64_t abreast = job_.abreast_;
      Work work = job_.schedule_.work(number * abreast);
      next_task_ = (number + 1) * abreast;
      compute(work, abreast, 1);
      for (int64_t index = 0; index < abreast; ++index, ++work.kv_head) {
        if (is_finite(groups_[index].outputs, groups_[index].rows.count, values_.padded())) {
          finish(groups_[index], work.split, 1);
        } else {  // It is repeated alone, in the place of the first.
          compute(work, 1, damping_for<Real>(work.sequence));
          finish(groups_[0], work.split, damping_);
        }
      }
    }

   private:
    // For `abreast` key heads, from the work's on.
    void compute(const Work& work, int64_t abreast, Real damping) {
      damping_ = damping;
      const KeyList list = job_.pattern_.band_of(work.sequence, work.kv_head);
      for (int64_t index = 0; index < abreast; ++index) start(index, work, list);
      const Range keys =
          list.keys_of_any(groups_->rows.queries()).intersect(job_.splits_.keys_of(work, kKeys));
      known_keys_ = {};
      Tile tile = first_tile_in(keys);
      advance(list, tile.keys);
      while (!tile.keys.empty()) {
        const Tile next = first_tile_in({tile.keys.end, keys.end});
        advance(list, next.keys);
        if (next.keys.empty() && abreast * keys.size() > 2 * kKeys) {  // Shorter tasks do not repay the look.
          job_.splits_.peek(job_.schedule_, next_task_, kKeys,
                            [&](const KeyList& other, Range first) { note_next(other, first); });
        }
        for (int64_t index = 0; index < abreast; ++index) {
          attend(groups_[index], list, tile, {index, abreast});
        }
        tile = next;
      }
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

    void finish(const Group& group, Split split, Real damping) const {
      for (int64_t row = 0; row < group.rows.count; ++row) {
        const Real sum = sum_of_lanes(group.sums[row]);
        job_.splits_.put(group.rows, row, split, group.outputs[row],
                         {group.references[row], sum, sum, damping});
      }
      job_.splits_.hand_in(group.rows, split);
    }

    // Passes over the tiles that the mask hides.
    Tile first_tile_in(Range keys) {
      if (!problem_.mask) return {{keys.begin, lesser(keys.begin + kKeys, keys.end)}};
      const RowSet<kDecodeRows>& rows = groups_->rows;
      for (int64_t first = keys.begin; first < keys.end; first += kKeys) {
        const Range tile{first, lesser(first + kKeys, keys.end)};
        if (!known_keys_.contains(tile)) {
          known_keys_ = {first, lesser(first + MaskMap<Real>::kMostKeys, keys.end)};
          known_cells_ = job_.mask_map_.cells(rows.sequence.index, rows.heads, rows.queries(), known_keys_,
                                              round_down(first, kStripKeys));
        }
        const uint64_t bits = known_cells_.bits_of(tile);
        if ((known_cells_.shown & bits) != 0) return {tile, (known_cells_.altered & bits) != 0};
      }
      return {};
    }

    void attend(Group& group, const KeyList& list, const Tile& tile, Abreast head) {
      const Matrix<Real> scores{scores_[0], kKeys};
      const int64_t keys = tile.keys.size();
      const Factors factors =
          problem_.has_8_bit_keys() ? Factors{keys_.factors(head), values_.factors(head)} : Factors{};
      keys_.with_tile(head, keys, group.rows.count, nullptr,
                      [&](auto rows) { dot_with_keys(group.queries, group.rows.count, rows, scores); });
      modify_scores(group, list, tile, factors.keys);
      const int64_t seen =
          tile.is_masked || problem_.distance_bias ? mark_seen(group.rows.count, keys) : keys;
      if (seen == 0) return;
      exponentiate(group, keys, factors.values);
      values_.with_tile(head, keys, group.rows.count, seen < keys ? is_seen_ : nullptr,
                        [&](auto rows) { add_values(scores, group.rows.count, rows, group.outputs); });
    }

    // Counts the keys that some row sees. Unless that is all of them, it marks them in is_seen_.
    int64_t mark_seen(int64_t rows, int64_t keys) {
      if (keys == kKeys) {
        auto is_hidden = load(scores_[0]) == -kInfinity<Real>;
        for (int64_t key = kWidth; key < kKeys; key += kWidth)
          is_hidden |= load(scores_[0] + key) == -kInfinity<Real>;
        if (!any(is_hidden)) return keys;
      }
      V count{};
      for (int64_t key = 0; key < keys; key += kWidth) {
        V is_seen{};
        for (int64_t row = 0; row < rows; ++row)
          is_seen = load(scores_[row] + key) != -kInfinity<Real> ? splat(Real{1}) : is_seen;
        store(is_seen_ + key, is_seen);
        count += is_seen;
      }
      return static_cast<int64_t>(sum_of_lanes(count));
    }

    void start(int64_t index, const Work& work, const KeyList& list) {
      Group& group = groups_[index];
      group.rows.assign(job_.pattern_.rows_of(work.sequence, work.kv_head + index), 0);
      group.queries = queries_.from(index * group.rows.count);
      group.outputs = outputs_.from(index * group.rows.count);
      clear(group.outputs, group.rows.count, values_.padded());
      for (int64_t row = 0; row < group.rows.count; ++row) {
        Real* query = group.queries[row];
        read_row(problem_.q, group.rows.row_in(problem_.q, row), problem_.head_dim, query, keys_.padded());
        for (int64_t channel = 0; channel < keys_.padded(); channel += kWidth) {
          store(query + channel, load(query + channel) * load(scales_ + channel));
        }
        group.references[row] = -kLargest<Real>;
        group.sums[row] = V{};
        if (problem_.distance_bias)
          group.distances[row] = {problem_.distance_bias, list, group.rows.head[row], group.rows.query[row]};
      }
    }

    // Turns the products in scores_ into scores, and raises the references to meet them.
    [[gnu::flatten, gnu::noinline]] void modify_scores(Group& group, const KeyPattern& pattern,
                                                       const Tile& tile, const Real* factors) {
      const int64_t first = tile.keys.begin;
      const int64_t padded = round_up(tile.keys.size(), kStep);
      const Real unit = unit_of_bytes(problem_.k.dtype);
      const bool is_in_band = pattern.keys_of_all(group.rows.queries()).intersect(tile.keys).size() == padded;
      V highest_of_rows[kDecodeRows];
      BitsOf<V> is_raised{};
      for (int64_t row = 0; row < group.rows.count; ++row) {
        Real copy[kKeys + kWidth];
        Real mask[kKeys];
        const Real* distances =
            problem_.distance_bias ? group.distances[row].find(problem_.distance_bias, first, copy) : nullptr;
        if (tile.is_masked) read_mask_row(problem_, group.rows, row, tile.keys, mask, padded);
        V highest = splat(group.references[row]);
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
            const Range seen = pattern.keys_of(group.rows.query[row]).intersect(tile.keys);
            for_each([&](V& vector, int64_t key) { vector = hide(vector, seen, first + key); });
          }
          for_each([&](V vector, int64_t key) {
            store(scores_[row] + key, vector);
            highest = max(highest, vector);
          });
        }
        highest_of_rows[row] = highest;
        is_raised |= (highest - group.references[row]) * kLog2E<Real> > kReferenceSlack;
      }
      if (any(is_raised)) raise_references(group, highest_of_rows);
    }

    // Turns scores_ into weights.
    [[gnu::flatten, gnu::noinline]] void exponentiate(Group& group, int64_t keys, const Real* factors) {
      const Real unit = unit_of_bytes(problem_.k.dtype);
      const Real damping = damping_;
      for (int64_t row = 0; row < group.rows.count; ++row) {
        const Real reference = group.references[row];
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
        group.sums[row] += sum;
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

    // Without a branch for each row, so that their latencies overlap. Under ALiBi most tiles come here.
    void raise_references(Group& group, const V* highest) const {
      for (int64_t row = 0; row < group.rows.count; ++row) {
        const V reference = splat(group.references[row]);
        const V maximum = splat(max_of_lanes(highest[row]));
        const V rise = (maximum - reference) * kLog2E<Real>;
        const auto is_raised = rise > kReferenceSlack;
        const V factor = exp2(is_raised ? -rise : V{});
        group.references[row] = (is_raised ? maximum : reference)[0];
        group.sums[row] *= factor;
        Real* const outputs = group.outputs[row];
        for (int64_t channel = 0; channel < values_.padded(); channel += kWidth)
          store(outputs + channel, load(outputs + channel) * factor);
      }
    }

    const Decode& job_;
    const AttentionProblem& problem_;
    ScoreRules<Real> rules_;
    StreamedRows<Real> keys_;
    StreamedRows<Real> values_;
    Real* scales_;
    Group* groups_;
    Matrix<Real> queries_;  // Of all groups.
    Matrix<Real> outputs_;
    Real damping_ = 1;
    int64_t next_task_ = 0;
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
  int64_t most_abreast_;
  int64_t abreast_ = 1;
  StretchCrew<Worker> crew_;
};

}  // namespace seqkern::cpu::SEQKERN_ISA
