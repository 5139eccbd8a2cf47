// What the backward's launcher hands to its main kernel.
#pragma once

#include <cfloat>
#include <cmath>
#include <cstdint>
#include <numbers>

#include "backend/attention_problem.h"
#include "cuda/attention/gradient_sums.h"
#include "cuda/attention/hopper/backward/row_statistics.h"
#include "cuda/attention/hopper/backward/schedule.h"
#include "cuda/attention/scaling.h"
#include "cuda/device.h"
#include "cuda/longformer/companion.h"
#include "cuda/ptx/tensor_map.h"

namespace seqkern::cuda::hopper::backward {

// A warpgroup's registers hold dK and dV for 64 keys and 128 channels. Two warpgroups divide the keys of a
// job, or with wider heads the channels.
constexpr int job_keys_of(int head_size) { return head_size <= 128 ? 128 : 64; }

enum class Variant : uint8_t {
  kPlain,
  kCap,
  kMask,  // One that is staged, or the same for all queries.
  kCapAndMask,
  kGeneral,       // Any cap, mask and dropout.
  kChannelScale,  // The same with one scale per channel.
};

// Beside wider heads, or the keys that a scale per channel splits in two, shared memory has no room for it.
constexpr bool can_stage_mask(int head_size, bool has_channel_scale) {
  return head_size <= 128 && !has_channel_scale;
}

// What turns a product into the argument of the cap's tanh, or without a cap into a score in units of log 2.
SEQKERN_INLINE float product_factor(float scale, float softcap) {
  const float factor = softcap != 0 ? scale / softcap : scale * std::numbers::log2e_v<float>;
  return fminf(fmaxf(factor, -FLT_MAX), FLT_MAX);
}

// One for each warpgroup that may hold some of a strip's channels.
inline constexpr int kTurnsPerStrip = 2;

// Sums, and for a deterministic backward counts of the additions that each strip has had.
struct OrderedSums {
  GradientSums sums;
  int* turns = nullptr;
};

struct Arguments {
  ptx::TensorMap q;
  ptx::TensorMap k;
  ptx::TensorMap v;
  ptx::TensorMap dout;
  ptx::TensorMap mask;
  bool is_mask_staged;  // TMA brings it. Otherwise threads read it from global memory.

  AttentionBackwardProblem problem;
  Schedule schedule;
  RowStatistics statistics;
  OrderedSums dq;
  OrderedSums dk;  // These two only where jobs share their keys, which for Longformer are the first gathered.
  OrderedSums dv;
  int* tickets;
  int* finished_jobs;  // For each key head, how many have added to the sums of dq.

  float scale;
  float softcap;
  float product_factor;
  Scaling scaling;  // For steps with coarse rows.

  // For Longformer.
  TokenIndex tokens;
  Division division;
  int flags;
};

template <class T, int kHeadSize>
void launch_kernel(const Queue& queue, Variant variant, const Arguments& arguments);

// For head sizes whose jobs have kLongformerJobKeys.
template <class T, int kHeadSize>
void launch_longformer_kernel(const Queue& queue, const Arguments& arguments);

}  // namespace seqkern::cuda::hopper::backward
