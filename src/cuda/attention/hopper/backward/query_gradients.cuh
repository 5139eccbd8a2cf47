// The warpgroup that computes dQ = dS K for each step, and adds it to the sums in global memory.
#pragma once

#include "cuda/attention/hopper/backward/diagonals.cuh"
#include "cuda/attention/hopper/backward/rounding.cuh"
#include "cuda/attention/hopper/backward/storage.cuh"
#include "cuda/attention/hopper/backward/turns.cuh"

namespace seqkern::cuda::hopper::backward {

template <class Config>
class QueryGradients {
 public:
  __device__ __forceinline__ QueryGradients(const Arguments& arguments, Storage<Config>& shared)
      : arguments_(arguments), shared_(shared) {}

  __device__ __forceinline__ void run() {
    ptx::RingPosition<Shared::kJobStages> position;
    for_each_job(shared_, [&](const Job& job) {
      if constexpr (Config::Walk::kClearsSums) await_zeros(arguments_, job);
      add_job(job);
      ptx::bulk_wait_written();
      pass_turn();
      if (is_sender()) shared_.added[position.stage].arrive();
      position.advance();
    });
  }

 private:
  using Shared = Storage<Config>;
  using T = typename Config::T;
  static constexpr uint32_t kNoStrip = ~0U;

  __device__ __forceinline__ void add_job(const Job& job) {
    const QuerySteps steps = uniform(job.steps);
    if (steps.tiles == 0) return;
    const uint32_t first_strip =
        uniform(arguments_.workspace.dq.sums.strips.first(job.index, job.q_origin) + warp_);
    const int last_query = uniform(job.q_len - 1 - warp_ * GradientSums::kStripRows);
    shared_.key_ring.wait_full(key_position_);
    const auto visit = [&](int head, int query, auto turn) {
      add_step(arguments_.workspace.dq.sums.strips.at(first_strip, head, query), query <= last_query, turn);
    };
    if constexpr (Config::kHasNotes) {
      for (int left = uniform(job.shown_steps); left > 0; --left) {
        shared_.dscore_ring.wait_full(dscore_position_);
        const StepPlace& place = shared_.notes.for_dq[steps_taken_++ % Shared::kPlaces];
        if (float* sums = arguments_.additions.bias.gradients; Config::kMayBias && sums)
          add_diagonals(shared_, dscore_position_.stage, warp_, sums + place.bias_corner);
        visit(uniform(place.head), uniform(place.query), [turn = uniform(place.turn)] { return turn; });
      }
    } else {
      steps.for_each(arguments_.problem.deterministic, [&](int head, int query) {
        shared_.dscore_ring.wait_full(dscore_position_);
        visit(head, query, [&] { return job.turn_at(query, Config::kJobKeys); });
      });
    }
    shared_.key_ring.release(key_position_);
    key_position_.advance();
  }

  // Each warp sends its own strip of the sums, so the four never wait for each other.
  template <class Turn>
  __device__ __forceinline__ void add_step(uint32_t strip, bool has_rows, Turn turn) {
    const GradientSums& sums = arguments_.workspace.dq.sums;
    const auto channels = static_cast<int>(sums.channels);
#pragma unroll 1
    for (int channel = 0; channel < channels; channel += kChunkChannels) {
      float dq[kChunkChannels / 2];
      const bool takes_turn = arguments_.workspace.dq.turns && channel == 0;
      int present = takes_turn && has_rows ? present_turn(counter_of(strip)) : 0;  // It arrives meanwhile.
      multiply(dq, channel);
      if (channel + kChunkChannels >= channels) shared_.dscore_ring.release(dscore_position_);
      if (takes_turn) {
        pass_turn();
        held_turn_ = turn();
        while (has_rows && __any_sync(kAllLanes, present != held_turn_))
          present = present_turn(counter_of(strip));
        held_strip_ = has_rows ? strip : kNoStrip;
      }
      if (has_rows) send(dq, sums.fragment(strip, channel), min(kChunkChannels, channels - channel));
    }
    dscore_position_.advance();
  }

  // As late as the next step, by when the additions have ended.
  __device__ __forceinline__ void pass_turn() {
    if (held_strip_ == kNoStrip) return;
    ptx::bulk_wait_written();
    start_turn(counter_of(held_strip_), held_turn_ + 1);
    held_strip_ = kNoStrip;
  }

  __device__ __forceinline__ int& counter_of(uint32_t strip) const {
    return arguments_.workspace.dq.turns[strip];
  }

  __device__ __forceinline__ void multiply(float (&dq)[kChunkChannels / 2], int channel) const {
    const auto& dscores = shared_.dscores[dscore_position_.stage];
    const auto& k = shared_.keys[key_position_.stage].k;
    ptx::wgmma_fence();
#pragma unroll
    for (int key = 0; key < Config::kJobKeys; key += ptx::kWgmmaDepth) {
      ptx::wgmma<T>(dq, dscores.summing_rows(key), k.summing_rows(key, channel), key > 0);
    }
    ptx::wgmma_commit();
    ptx::wgmma_wait<0>();
    ptx::pin(dq);
    if constexpr (Config::kScalesChannels) {
#pragma unroll
      for (float& value : dq) value *= shared_.scale;
    }
  }

  __device__ __forceinline__ void send(const float (&dq)[kChunkChannels / 2], float* to, int channels) {
    auto& chunk = shared_.dq_chunks[warp_][chunks_sent_++ % Config::kSumStages];
    ptx::bulk_wait_read<Config::kSumStages - 1>();
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kChunkChannels / GradientSums::kFragmentChannels; ++i) {
      chunk[i][threadIdx.x % kWarpSize] = {dq[4 * i], dq[4 * i + 1], dq[4 * i + 2], dq[4 * i + 3]};
    }
    ptx::fence_async_shared();
    __syncwarp();
    if (is_sender()) {
      ptx::bulk_add(to, ptx::shared_address(chunk), channels * GradientSums::kStripRows * sizeof(float));
      ptx::bulk_commit();
    }
  }

  // Always the same lane, since only the thread that commits a copy can wait for it.
  __device__ __forceinline__ static bool is_sender() { return ptx::elect_one(); }

  const Arguments& arguments_;
  Shared& shared_;
  const int warp_ = uniform(threadIdx.x / kWarpSize % kWarpgroupWarps);
  ptx::RingPosition<Config::kKeyStages> key_position_;
  ptx::RingPosition<Shared::kScoreStages> dscore_position_;
  uint32_t chunks_sent_ = 0;
  uint32_t steps_taken_ = 0;
  uint32_t held_strip_ = kNoStrip;
  int held_turn_ = 0;
};

}  // namespace seqkern::cuda::hopper::backward
