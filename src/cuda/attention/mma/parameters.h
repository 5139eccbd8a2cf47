// What the host hands to the mma.sync kernels.
#pragma once

#include <cstdint>

#include "backend/attention_problem.h"
#include "cuda/attention/gradient_sums.h"
#include "cuda/attention/mma/tiling.h"
#include "cuda/device.h"
#include "cuda/divisor.h"

namespace seqkern::cuda::mma {

// A score is `late` times the product q.k after it has been modified. Without modifiers `late` is the scale,
// which then costs nothing.
struct Scaling {
  bool modifies;
  float early;  // What the product is multiplied by first; with a cap, to give the argument of tanh.
  float cap;
  float late;  // Positive.
};

// Results over parts of the keys, not yet normalised. A maximum and a sum are finer than an lse.
struct SplitResults {
  static constexpr int kMaxCount = 256;

  struct alignas(8) Row {
    float maximum;
    float sum;
  };

  static int width_for(int64_t channels) { return static_cast<int>(round_up(greater(channels, 1), 8)); }

  int count;
  int width;      // The channels, padded to whole fragments
  Row* rows;      // One for each slot. A row has consecutive slots.
  float* values;  // (slots, width)
};

// What the backward needs of each query besides its rows.
struct alignas(8) QueryTerms {
  float lse;    // +inf where nothing is visible.
  float delta;  // dout . out - dlse
};

// The grid. Its blocks are numbered by slice of channels first, then tile of rows, head, split and item.
struct Work {
  Divisor slices;
  Divisor tiles;
  Divisor heads;
  Divisor splits;
  int64_t items;
  Divisor group;  // Query heads per key head.

  int64_t blocks() const { return items * splits.value() * heads.value() * tiles.value() * slices.value(); }
};

struct ForwardParameters {
  AttentionProblem problem;
  Scaling scaling;
  Work work;
  SplitResults splits;  // Unused if their count is 1.
};

struct BackwardParameters {
  AttentionBackwardProblem problem;  // Its q has the channel scale in it.
  Scaling scaling;
  Work work;
  const QueryTerms* terms;  // (B, Hq, Tq)
  GradientSums dq_sums;     // For kAllGradients.
  SplitResults splits;      // For walks that split. Its values are those of dq or dk.
  float* dv_slots;
};

void launch_query_terms(const Queue& queue, const AttentionBackwardProblem& problem, QueryTerms* terms);
void launch_decode(const Queue& queue, const Variant& variant, const ForwardParameters& parameters);
void launch_split_merge(const Queue& queue, const ForwardParameters& parameters);

// Each format has a file of its own for each of the two.
template <Format kFormat>
void launch_forward(const Queue& queue, const Variant& variant, const ForwardParameters& parameters);

template <Format kFormat>
void launch_backward(const Queue& queue, const Variant& variant, const BackwardParameters& parameters);

}  // namespace seqkern::cuda::mma
