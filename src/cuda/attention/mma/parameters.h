// What the host hands to the mma.sync kernels.
#pragma once

#include <cstdint>

#include "backend/attention/query_terms.h"
#include "cuda/attention/gradient_sums.h"
#include "cuda/attention/mask_tiles.h"
#include "cuda/attention/mma/tiling.h"
#include "cuda/attention/page_table.h"
#include "cuda/attention/scheduler.h"
#include "cuda/attention/score_rule.h"
#include "cuda/device.h"
#include "cuda/divisor.h"

namespace seqkern::cuda::mma {

// Results over parts of the keys, not yet normalised. A maximum and a sum are finer than an lse.
struct SplitResults {
  struct alignas(16) Row {
    float maximum;
    float sum;
    float rounded_sum;  // Only where an exact out is wanted.
  };

  static int width_for(int64_t channels) { return static_cast<int>(round_up(greater(channels, 1), 8)); }

  int count;      // The most for any row.
  int width;      // The channels, padded to whole fragments
  Row* rows;      // One for each slot. A row has consecutive slots.
  float* values;  // (slots, width)
};

// Where merged rows go. Any of the three may be absent.
struct MergedViews {
  HeadsView plain;
  HeadsView exact = {};  // An f32 out of 16-bit inputs, or a remainder.
  HeadsView lse = {};

  static MergedViews of(const AttentionProblem& problem) {
    if (problem.out.dtype != problem.dtype) return {{}, problem.out, problem.lse};
    return {problem.out, problem.out_remainder, problem.lse};
  }
};

// The grid: a block for each slice of the channels of each work. Its heads are key heads.
struct Blocks {
  Schedule schedule;
  Divisor slices;
  Divisor group;         // Query heads per key head.
  Divisor mask_queries;  // What an element of the mask stands for.
  Divisor mask_keys;
  MaskTiles mask_tiles;

  static Blocks of(const AttentionInputs& inputs, const Schedule& schedule, int64_t slices = 1) {
    return {schedule,
            Divisor(slices),
            Divisor(inputs.group_size()),
            Divisor(inputs.mask_queries),
            Divisor(inputs.mask_keys),
            MaskTiles::of(inputs)};
  }

  int64_t count() const { return int64_t{schedule.tickets()} * slices.value(); }
};

struct ForwardParameters {
  AttentionProblem problem;
  ScoreRule score_rule;
  Blocks blocks;
  SplitResults splits;  // For the works that are split.
  PageTable pages = {};
};

// What a backward can learn of its rows only on the device, as bits.
inline constexpr int kHasCoarseRows = 1;
inline constexpr int kHasWildEmptyRows = 2;

struct BackwardParameters {
  AttentionBackwardProblem problem;  // Its q has the channel scale in it.
  ScoreRule score_rule;
  Blocks blocks;
  const QueryTerms<float>* terms;  // (B, Hq, Tq)
  GradientSums dq_sums;            // For kAllGradients.
  SplitResults splits;             // For walks that split. Its values are those of dq, dk, dmask or the bias.
  float* dv_slots;
  const int* condition = nullptr;  // If there is one, the passes run only where it has kHasCoarseRows.
};

struct RefineParameters {
  AttentionBackwardProblem problem;
  ScoreRule score_rule;
  Blocks blocks;
  Refinement refinement;
  int* findings;  // Cleared for the kernels that follow, unless null.
};

void launch_query_terms(const Queue& queue, const AttentionBackwardProblem& problem,
                        QueryTerms<float>* terms);
void launch_decode(const Queue& queue, const Variant& variant, const ForwardParameters& parameters);

// Each format has a file of its own for each of the two.
template <Format kFormat>
void launch_forward(const Queue& queue, const Variant& variant, const ForwardParameters& parameters);

template <Format kFormat>
void launch_backward(const Queue& queue, const Variant& variant, const BackwardParameters& parameters);

}  // namespace seqkern::cuda::mma
