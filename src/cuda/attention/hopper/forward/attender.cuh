// A warpgroup that computes: the main loop of the forward.
//
// Each step starts two products, this tile's scores and the previous tile's weights times its values, and
// runs the softmax on the first while the second is under way. The previous tile may belong to the previous
// queries, so the tensor cores do not drain between them. The warpgroups take turns to start their products,
// which puts the softmax of one beside the products of another.
#pragma once

#include "cuda/attention/hopper/forward/modifiers.cuh"
#include "cuda/attention/hopper/forward/output.cuh"
#include "cuda/attention/hopper/forward/queries.cuh"
#include "cuda/attention/hopper/forward/softmax.cuh"
#include "cuda/attention/row_end.cuh"

namespace seqkern::cuda::hopper::forward {

template <class Config>
class Attender {
  using Parameters = typename Config::Parameters;
  using Work = typename Config::Work;
  using Pattern = typename Config::Walk::template Pattern<Config>;

 public:
  __device__ __forceinline__ Attender(const Parameters& parameters, Storage<Config>& storage, int warp)
      : parameters_(parameters),
        storage_(storage),
        warp_(warp),
        group_(warp / 4),
        queries_(storage, group_),
        cursor_(storage, group_),
        modifiers_(parameters, storage, group_),
        dropout_(parameters),
        softmax_(modifiers_.unit(), std::is_same_v<T, Float16> ? 0 : parameters.score_rule.damping) {}

  __device__ __forceinline__ void run() {
    if (group_ == Config::kGroups - 1) pass_turn();
    // The very first step has no previous tile. Its second product reads whatever is there, and is dropped.
    bool has_previous = false;
    for (Work work = queries_.next_work(); work.steps > 0; work = queries_.next_work()) {
      cursor_.enter(work);
      const Row row{work.item, work.head, work.first_query + warp_row() + first_row_in_warp()};
      const Destination destination = Destination::of(work, warp_row());
      Pattern pattern(work, row.query);
      queries_.prepare();

      start_products(has_previous, 0);
      if (has_previous) finish_softmax();
      Scored first = await_scores(work, row, pattern, 0);
      if constexpr (Config::kDefers) first.pending.template settle<Config::kMayBias>(scores_);
      pattern.start(softmax_, scores_, work, first.place);
      await_sums();
      if (has_previous) cursor_.release_values(true);
      const RoundedSums finished = rounded_;
      rounded_ = {};
      keep_weights();  // It frees the registers that an exact out needs.
      if (has_previous) store_sums(finished);
      destination_ = destination;
      has_previous = true;
      has_sums_ = false;

      for (int step = 1; step < work.steps; ++step) {
        start_products(true, step);
        const Scored scored = await_scores(work, row, pattern, step);
        pattern.hide(scores_, scored.place);
        if constexpr (Config::kDefers) {
          softmax_.update<Config::kMayBias>(scores_, scored.pending);
        } else {
          softmax_.update(scores_);
        }
        await_sums();
        cursor_.release_values(false);
        if constexpr (Config::kMayDrop) softmax_.rescale(rounded_.sums);
        keep_weights();
        softmax_.rescale(sums_);
        has_sums_ = true;
      }
      cursor_.leave();
    }

    if (!has_previous) return;  // The host knows only how many works there may be.
    cursor_.await_values();
    ptx::wgmma_fence();
    multiply_values();
    if constexpr (Config::kGeneral) rounded_.add<T>(weights_);
    finish_softmax();
    await_sums();
    store_sums(rounded_);
    ptx::bulk_wait_read();
  }

 private:
  using T = typename Config::Element;
  static constexpr int kScores = Config::kKeys / 2;
  // For an exact out, the product takes columns of ones after the values' first panel. They sum the weights.
  static constexpr int kPanel = Storage<Config>::KeyTile::kPanelColumns;
  static constexpr int kCounts = Config::kCountsByOnes ? 4 : 0;

  struct Scored {
    int place;  // Of the step, in the band.
    Pending pending;
  };

  __device__ __forceinline__ int warp_row() const {
    return (Config::kDividesChannels ? warp_ % 4 : warp_) * kWarpRows;
  }
  __device__ __forceinline__ int first_channel() const {
    return Config::kDividesChannels ? group_ * Config::kGroupChannels : 0;
  }

  __device__ __forceinline__ void await_turn() const {
    ptx::named_sync(1 + group_, 2 * ptx::kWarpgroupThreads);
  }

  __device__ __forceinline__ void pass_turn() const {
    ptx::named_arrive(group_ == Config::kGroups - 1 ? 1 : 2 + group_, 2 * ptx::kWarpgroupThreads);
  }

  __device__ __forceinline__ void start_products(bool has_previous, int step) {
    cursor_.await_keys(step);
    if (has_previous) cursor_.await_values();
    await_turn();
    ptx::wgmma_fence();
    queries_.multiply(scores_, cursor_);
    multiply_values();
    pass_turn();
    if constexpr (Config::kGeneral) rounded_.add<T>(weights_);
  }

  __device__ __forceinline__ void multiply_values() {
#pragma unroll
    for (int key = 0; key < Config::kKeys; key += ptx::kWgmmaDepth) {
      const auto multiply = [&](auto& sums, auto values) {
        ptx::wgmma<T>(sums, weights_ + key / 4, values, has_sums_ || key > 0);
      };
      if constexpr (kCounts == 0) {
        multiply(sums_, cursor_.values(key, first_channel()));
      } else {
        constexpr int kFirst = kPanel / 2 + kCounts;
        multiply(reinterpret_cast<float(&)[kFirst]>(sums_),
                 cursor_.values(key, first_channel()).followed_by(storage_.ones.summing_rows(0)));
        if constexpr (Config::kGroupChannels > kPanel)
          multiply(reinterpret_cast<float(&)[(Config::kGroupChannels - kPanel) / 2]>(sums_[kFirst]),
                   cursor_.values(key, first_channel() + kPanel));
      }
    }
    ptx::wgmma_commit();
  }

  __device__ __forceinline__ StepNote note_of(int step) const {
    if constexpr (Config::kHasNotes) {
      const StepNote& note = storage_.notes[cursor_.stage()];
      return {note.place, note.kinds.of_group(group_), note.bias};
    } else {
      return {step};
    }
  }

  __device__ __forceinline__ Scored await_scores(const Work& work, const Row& row, Pattern& pattern,
                                                 int step) {
    const StepNote note = note_of(step);
    const int first_key = work.first_key + note.place * Config::kKeys;
    pattern.inspect(storage_, cursor_);
    dropout_.draw([&](const WeightDropout& rule, int key) {
      return Pattern::kept(parameters_, rule, work, row, first_key + key);
    });
    ptx::wgmma_wait<1>();
    ptx::pin(scores_);
    cursor_.release_keys(step == work.steps - 1);
    if (step == work.steps - 1) queries_.finish();
    return {note.place, modifiers_.apply(scores_, row, first_key, note)};
  }

  __device__ __forceinline__ void await_sums() {
    ptx::pin(scores_);
    ptx::wgmma_wait<0>();
    ptx::pin(sums_);
    ptx::pin(weights_);
  }

  __device__ __forceinline__ void keep_weights() {
    dropout_.apply(scores_, rounded_);
#pragma unroll
    for (int i = 0; i < kScores; i += 2) weights_[i / 2] = pack<T>(scores_[i], scores_[i + 1]);
    ptx::pin(weights_);
    cursor_.advance();
  }

  // Stores the lse, and finds the factors for store_sums.
  __device__ __forceinline__ void finish_softmax() {
    const AttentionProblem& problem = parameters_.problem;
    float lse[2];
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float total = softmax_.total(row) * destination_.validity;
      normalisers_[row] = total == 0 ? 0 : __fdividef(dropout_.kept_scale(), total);
      lse[row] = softmax_.log_sum_exp(row, total);
    }
    key_share_ = 1;
    if (Config::Walk::kMaySink && destination_.sink != -INFINITY) {
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        const float share = __fdividef(1, 1 + __expf(destination_.sink - lse[row]));
        normalisers_[row] *= share;
        if (threadIdx.x % 2 == row) key_share_ = share;
        lse[row] = lse_with_sink(lse[row], destination_.sink);
      }
    }
    const int row = threadIdx.x % 4;
    const auto [item, head, first_query] = destination_.own_row();
    const int query = first_query + 8 * row;
    if (problem.lse && row < 2 && query >= 0 && query < problem.q_len) {
      static_cast<float*>(problem.lse.data)[problem.lse.offset(item, head, query)] =
          row == 0 ? lse[0] : lse[1];
    }
  }

  // The pair that an accumulator without the counts has from register i on.
  __device__ __forceinline__ float2 sums_at(int i) const {
    const float* pair = sums_ + i + (i < kPanel / 2 ? 0 : kCounts);
    return {pair[0], pair[1]};
  }

  __device__ __forceinline__ void store_sums(const RoundedSums& counted) {
    const WarpOutput<Config> output{parameters_, storage_.outs[warp_], destination_.own_row(),
                                    first_channel()};
    const auto rounded = [&](int i) {
      const float2 pair = sums_at(i) * normalisers_[row_of(i)];
      return pack<T>(pair.x, pair.y);
    };
    if (Config::kGeneral ? parameters_.wants_exact_out : Config::kCountsByOnes) {
      store_exact_sums(output, rounded, counted);
    } else {
      output.send(rounded);
    }
  }

  template <class Rounded>
  __device__ __forceinline__ void store_exact_sums(const WarpOutput<Config>& output, Rounded rounded,
                                                   const RoundedSums& counted) {
    float factors[2];
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float by_ones = sums_[kCounts == 0 ? 0 : kPanel / 2 + 2 * row];
      const float total = kCounts == 0       ? counted.total(row)
                          : Config::kMayDrop ? by_ones + counted.total(row)
                                             : by_ones;
      const float share = Config::Walk::kMaySink ? __shfl_sync(kAllLanes, key_share_, row, 2) : 1;
      factors[row] = normalisers_[row] == 0
                         ? 0
                         : __fdividef(dropout_.kept_scale() * share, total * destination_.validity);
    }
    const auto exact = [&](int i) { return sums_at(i) * factors[row_of(i)]; };
    if (!parameters_.problem.out_remainder) return output.write_floats(exact);
    output.send(rounded, [&](int i) { return remainders_of<T>(exact(i), rounded(i)); });
  }

  const Parameters& parameters_;
  Storage<Config>& storage_;
  int warp_;
  int group_;
  Queries<Config> queries_;
  typename Config::Walk::template Cursor<Config> cursor_;
  ScoreModifiers<Config> modifiers_;
  DroppedWeights<Config> dropout_;
  OnlineSoftmax softmax_;

  float scores_[kScores];
  uint32_t weights_[kScores / 2] = {};                     // Of the previous tile.
  float sums_[Config::kGroupChannels / 2 + kCounts] = {};  // Of weights times values.
  RoundedSums rounded_;                                    // Those that no ones count.
  bool has_sums_ = false;

  Destination destination_{};  // Of the sums.
  float normalisers_[2] = {};
  float key_share_ = 1;  // What a sink leaves to the keys, in the first row or for odd lanes the second.
};

}  // namespace seqkern::cuda::hopper::forward
