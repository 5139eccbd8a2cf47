// The warpgroups that hold dK and dV for a job's keys: the backward's main loop.
#pragma once

#include "cuda/attention/hopper/backward/keys.cuh"
#include "cuda/attention/hopper/backward/output.cuh"
#include "cuda/attention/hopper/backward/scores.cuh"
#include "cuda/attention/mma/parameters.h"

namespace seqkern::cuda::hopper::backward {

// The gradients that a warpgroup holds.
enum class Held : uint8_t { kBoth, kOfKeys, kOfValues };

// Unless kMayBeUnusual, the row statistics must have no findings.
template <class Config, Held kHeld, bool kMayBeUnusual>
class KeyGradients {
 public:
  __device__ __forceinline__ KeyGradients(const Arguments& arguments, Storage<Config>& shared, int group)
      : arguments_(arguments), shared_(shared), group_(group), mask_(arguments, shared) {}

  __device__ __forceinline__ void run() {
    for_each_job(shared_, [&](const Job& job) {
      Gradient dk = {};
      ValueGradient dv = {};
      if (const QuerySteps steps = uniform(job.steps); steps.tiles > 0) accumulate(job, steps, dk, dv);
      finish(job, dk, dv);
    });
    await_sent_strips();
  }

 private:
  using Shared = Storage<Config>;
  using T = typename Config::T;
  using Gradient = float[Config::kKeySize / 2];
  using ValueGradient = float[Config::kValueSize / 2];
  static constexpr bool kHoldsDk = kHeld != Held::kOfValues;
  static constexpr bool kHoldsDv = kHeld != Held::kOfKeys;
  using Keys = KeyOperand<decltype(Shared::Keys::k),
                          Config::kHasSpareRegisters || (!kHoldsDk && Config::kValueSize <= 128)>;
  using Values = KeyOperand<decltype(Shared::Keys::v), Config::kHasSpareRegisters>;

  __device__ __forceinline__ void accumulate(const Job& job, const QuerySteps& steps, Gradient& dk,
                                             ValueGradient& dv) {
    shared_.key_ring.wait_full(key_position_);
    complete_keys<Config>(keys(), job, arguments_);
    if constexpr (Config::kScalesChannels) scale_keys<Config>(keys(), shared_.channel_scales);
    const Keys k(keys().k, first_row(), warp_row());
    const Values v(keys().v, first_row(), warp_row());
    if constexpr (Config::kHasNotes) {
      for (int left = uniform(job.shown_steps); left > 0; --left) {
        shared_.step_ring.wait_full(step_position_);
        // Hiding the row keeps the compiler from holding the addresses of every kind of mask across steps.
        const int row = thread_in_branch() / kWarpSize * 16 % Config::kJobKeys;
        const uint32_t flags = note().flags;
        const bool is_partial = (flags & StepNote::kFirstIsPartial << group_) != 0;
        step({job, statistics(), note().head, note().query, is_partial, group_, row, flags}, k, v, dk, dv);
      }
    } else {
      const QueryRange seeing_all = job.steps_seeing_all(job.first_key + first_row(), ptx::kWgmmaRows);
      const QueryRange whole{uniform(seeing_all.begin), uniform(seeing_all.end)};
      steps.for_each(arguments_.problem.deterministic, [&](int head, int query) {
        shared_.step_ring.wait_full(step_position_);
        const WarpStep at{job,    statistics(), head, query, query < whole.begin || query >= whole.end,
                          group_, warp_row()};
        // A step that sees none of the keys is two tiles beyond one that sees all.
        constexpr int kRamp = 2 * (kStepQueries - 1);
        if (Config::Walk::kHasNarrowBands && (query < whole.begin - kRamp || query >= whole.end + kRamp))
          return skip(at);
        step(at, k, v, dk, dv);
      });
    }
    shared_.key_ring.release(key_position_);
    key_position_.advance();
  }

  // All tiles are transposed, keys by queries, so that P and dS feed the next products from registers.
  __device__ __forceinline__ void step(const WarpStep& at, const Keys& k, const Values& v, Gradient& dk,
                                       ValueGradient& dv) {
    const bool has_shifts = has_unusual_rows_ && attend_to_unusual_rows(at);
    const auto& queries = shared_.queries[step_position_.stage];
    StepValues products;
    StepValues dweights;
    StepPairs weights;
    StepPairs dscores;

    // With registers for both at once, dP is computed behind the exponentials.
    constexpr bool kOverlaps =
        (Config::kHasSpareRegisters || (!kHoldsDv && Config::kKeySize < 256)) && !Config::kIsGeneral;
    // A mask in global memory needs the registers of S, to have all its loads under way at once.
    constexpr bool kStartsFirst = Config::kHasSpareRegisters || !Config::kIsGeneral;

    if constexpr (kStartsFirst) start_scores(products, k, queries.q);
    if constexpr (kOverlaps) start_product<Config::kValueSize>(dweights, v, queries.dout);
    Scores<Config> scores(arguments_, shared_, at, has_shifts, mask_, step_position_.stage);
    if constexpr (!kStartsFirst) start_scores(products, k, queries.q);
    ptx::wgmma_wait<kOverlaps ? 1 : 0>();
    ptx::pin(products);
    scores.weigh(products, weights);

    if constexpr (kHoldsDk && !kOverlaps) start_product<Config::kValueSize>(dweights, v, queries.dout);
    if constexpr (kHoldsDv) start_sum(dv, weights, queries.dout);
    if constexpr (kHoldsDk) {
      ptx::wgmma_wait<kHoldsDv ? 1 : 0>();
      ptx::pin(dweights);
      scores.differentiate(weights, dweights, dscores);
      start_sum(dk, dscores, queries.q);
      if (arguments_.workspace.dq.sums) send(at, dscores);
    }
    ptx::wgmma_wait<0>();
    if constexpr (kHoldsDk) ptx::pin(dk);
    if constexpr (kHoldsDv) ptx::pin(dv);
    shared_.step_ring.release(step_position_);
    shared_.advance_step(step_position_, arguments_);
  }

  // Clears the queries that see nothing, which may hold NaN. Tells whether any row has a shift.
  __device__ __forceinline__ bool attend_to_unusual_rows(const WarpStep& at) {
    const StepStatistics& statistics = at.statistics;
    const unsigned thread = thread_in_branch();
    const auto any_of = [&](const float* statistic, auto holds) {
      const float2 pair = reinterpret_cast<const float2*>(statistic)[thread % kWarpSize];
      return __any_sync(kAllLanes, holds(pair.x) || holds(pair.y));
    };
    if (any_of(statistics.log_sum, [](float log_sum) { return log_sum == INFINITY; })) {
      auto& queries = shared_.queries[step_position_.stage];
      const int row = thread % kStepQueries;
      if (statistics.log_sum[row] == INFINITY) {
        if (thread & kStepQueries) {
          queries.dout.clear_row(row);
        } else {
          queries.q.clear_row(row);
        }
      }
      ptx::fence_async_shared();
      ptx::named_sync(2 + group_, ptx::kWarpgroupThreads);
    }
    return Config::kMayShift && (shared_.findings & mma::kHasCoarseRows) != 0 &&
           any_of(at.shifts(arguments_), [](float shift) { return shift != 0; });
  }

  // The first or last step of a band, which only the other warpgroup's keys take part in.
  __device__ __forceinline__ void skip(const WarpStep& at) {
    if (arguments_.workspace.dq.sums) send(at, {});
    shared_.step_ring.release(step_position_);
    shared_.advance_step(step_position_, arguments_);
  }

  template <class QueryTile>
  __device__ __forceinline__ void start_scores(StepValues& products, const Keys& k,
                                               const QueryTile& q) const {
    start_product<Config::kKeySize>(products, k, q);
    if constexpr (Config::kScalesChannels) {
      start_product<Config::kKeySize>(products, KeysInShared(keys().k_remainder, first_row(), warp_row()), q,
                                      true);
    }
  }

  // result = keys queries^T
  template <int kChannels, class Operand, class QueryTile>
  __device__ __forceinline__ static void start_product(StepValues& result, const Operand& keys,
                                                       const QueryTile& queries, bool accumulate = false) {
    ptx::wgmma_fence();
#pragma unroll
    for (int channel = 0; channel < kChannels; channel += ptx::kWgmmaDepth) {
      ptx::wgmma<T>(result, keys.from(channel), queries.summing_columns(0, channel),
                    accumulate || channel > 0);
    }
    ptx::wgmma_commit();
  }

  // sum += factors queries
  template <int kCount, class QueryTile>
  __device__ __forceinline__ static void start_sum(float (&sum)[kCount], StepPairs& factors,
                                                   const QueryTile& queries) {
    // The assembler fits an instruction to the 128 registers that a thread starts with.
    constexpr int kPart = kCount < 128 ? kCount : kCount / 2;
    ptx::pin(factors);
    ptx::wgmma_fence();
#pragma unroll
    for (int query = 0; query < kStepQueries; query += ptx::kWgmmaDepth) {
#pragma unroll
      for (int i = 0; i < kCount; i += kPart)
        ptx::wgmma<T>(reinterpret_cast<float(&)[kPart]>(sum[i]), factors + query / 4,
                      queries.summing_rows(query, 2 * i), true);
    }
    ptx::wgmma_commit();
  }

  // Only dQ mixes keys, so nowhere else in a step need a gathering walk's hidden ones be left out.
  __device__ __forceinline__ void send(const WarpStep& at, const StepPairs& dscores) {
    const uint32_t hidden = Config::kGathers ? at.hidden_keys() : 0;
    shared_.dscore_ring.wait_empty(dscore_position_);
    await_sent_strips();
#pragma unroll
    for (int query = 0; query < kStepQueries; query += 16) {
      uint32_t block[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) block[i] = (hidden >> i % 2 * 8 & 1) != 0 ? 0 : dscores[query / 4 + i];
      shared_.dscores[dscore_position_.stage].write_block(warp_row(), query, block);
    }
    ptx::fence_async_shared();
    __syncwarp();
    if (ptx::elect_one()) shared_.dscore_ring.full[dscore_position_.stage].arrive();
    dscore_position_.advance();
  }

  // Rounded keys carry the ratios of the scales in dQ, but dK has to take them here.
  __device__ __forceinline__ void scale_channels(Gradient& dk) const {
#pragma unroll
    for (int i = 0; i < Config::kKeySize / 2; ++i)
      dk[i] *= shared_.channel_scales.ratios[WarpStep::column(i)];
  }

  __device__ __forceinline__ void finish(const Job& job, Gradient& dk, ValueGradient& dv) const {
    const AttentionBackwardProblem& problem = arguments_.problem;
    const KeyStrip<Config> strip(job, arguments_, warp_row());
    const float dk_factor = shared_.scale;
    const float dv_factor = Config::kMayDrop ? shared_.kept_scale : 1;
    // The buffers of the next two steps' dS.
    const auto spare_tile = [&](auto position) {
      return [&, position ]() -> auto& {
        shared_.dscore_ring.wait_empty(position);
        return shared_.dscores[position.stage];
      };
    };
    await_sent_strips();
    if constexpr (kHoldsDk) {
      if constexpr (Config::kScalesChannels) scale_channels(dk);
      strip.deliver(dk, dk_factor, problem.dk, problem.head_dim, arguments_.workspace.dk, arguments_.dk,
                    spare_tile(dscore_position_));
    }
    if constexpr (kHoldsDv) {
      strip.deliver(dv, dv_factor, problem.dv, problem.value_dim, arguments_.workspace.dv, arguments_.dv,
                    spare_tile(dscore_position_.next()));
    }
  }

  __device__ __forceinline__ static void await_sent_strips() {
    if constexpr (Config::kSendsStrips) {
      ptx::bulk_wait_read();
      __syncwarp();
    }
  }

  __device__ __forceinline__ const StepNote& note() const {
    return shared_.notes.of_steps[step_position_.stage];
  }
  __device__ __forceinline__ const StepStatistics& statistics() const {
    return shared_.statistics[step_position_.stage];
  }
  __device__ __forceinline__ auto& keys() const { return shared_.keys[key_position_.stage]; }
  __device__ __forceinline__ int first_row() const { return Config::first_row(group_); }
  __device__ __forceinline__ int warp_row() const { return threadIdx.x / kWarpSize * 16 % Config::kJobKeys; }

  const Arguments& arguments_;
  Shared& shared_;
  const int group_;
  const bool has_unusual_rows_ = kMayBeUnusual && uniform(shared_.findings) != 0;
  MaskReader<Config> mask_;
  ptx::RingPosition<Config::kKeyStages> key_position_;
  ptx::RingPosition<Config::kStepStages> step_position_;
  ptx::RingPosition<Shared::kScoreStages> dscore_position_;
};

}  // namespace seqkern::cuda::hopper::backward
