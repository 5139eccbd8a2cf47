// What the backward's launcher hands to its main kernel.
#pragma once

#include <cstddef>
#include <cstdint>

#include "backend/attention_problem.h"
#include "cuda/attention/gradient_sums.h"
#include "cuda/attention/hopper/additions.h"
#include "cuda/attention/hopper/backward/jobs.h"
#include "cuda/attention/hopper/backward/row_statistics.h"
#include "cuda/attention/hopper/features.h"
#include "cuda/attention/score_rule.h"
#include "cuda/device.h"
#include "cuda/ptx/tensor_map.h"

namespace seqkern::cuda::hopper::backward {

// A warpgroup's registers hold dK and dV for 64 keys and 128 channels. Two warpgroups divide the keys of a
// job, or with wider heads one holds dK and the other dV.
constexpr int job_keys_of(int head_size) { return head_size <= 128 ? 128 : 64; }

// Beside wider heads, or the keys that a scale per channel splits in two, shared memory has no room for it.
constexpr bool can_stage_mask(int head_size, bool has_channel_scale) {
  return head_size <= 128 && !has_channel_scale;
}

// Whether the copy engine writes dK and dV, which takes threads as long as a step. Wider heads leave no
// buffer for it.
constexpr bool sends_strips(int head_size) { return head_size == 64; }

// Sums, and for a deterministic backward counts of the additions that each strip has had.
struct OrderedSums {
  GradientSums sums;
  int* turns = nullptr;
};

struct Workspace {
  RowStatistics statistics;
  BiasTable bias;
  OrderedSums dq;
  OrderedSums dk;  // These two only where jobs share their keys.
  OrderedSums dv;
  int* tickets;
  int* finished_jobs;   // For each key head, how many have added to the sums of dq,
  int* cleared_strips;  // and how many of those have been made ready.
  std::byte* zeros;     // All but the statistics, the bias and the sums of dq starts as zeros.
  size_t zero_count;

  // The first `shared_keys` of a head get their gradients from several jobs.
  static Workspace take(WorkspaceCarver& carver, const AttentionBackwardProblem& problem,
                        int64_t shared_keys);
};

struct Arguments {
  ptx::TensorMap q;
  ptx::TensorMap k;
  ptx::TensorMap v;
  ptx::TensorMap dout;
  ptx::TensorMap dk;  // These two where sends_strips.
  ptx::TensorMap dv;
  ptx::TensorMap mask;
  bool is_mask_staged;  // TMA brings it. Otherwise threads read it from global memory.

  AttentionBackwardProblem problem;
  Additions additions;
  ScoreRule score_rule;
  float product_factor;  // The rule's.
  float scale;
  Jobs jobs;
  Schedule rows;  // Of tiles of queries, in the order of the jobs' key heads.
  Workspace workspace;
};

bool can_serve(const AttentionBackwardProblem& problem);

int head_size_of(const AttentionInputs& inputs);

Arguments make_arguments(const AttentionBackwardProblem& problem, const Jobs& jobs, const Schedule& rows,
                         const Workspace& workspace);

template <class T, int kHeadSize>
void launch_backward(const Queue& queue, Features features, const Arguments& arguments);

}  // namespace seqkern::cuda::hopper::backward
