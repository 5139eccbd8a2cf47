// What the host hands to the forward kernel.
#pragma once

#include <cstddef>

#include "cuda/attention/hopper/additions.h"
#include "cuda/attention/hopper/forward/tiling.h"
#include "cuda/attention/page_table.h"
#include "cuda/attention/scheduler.h"
#include "cuda/attention/score_rule.h"
#include "cuda/ptx/tensor_map.h"

namespace seqkern::cuda::hopper::forward {

struct Parameters {
  ptx::TensorMap q;
  ptx::TensorMap k;
  ptx::TensorMap v;
  ptx::TensorMap out;
  ptx::TensorMap mask;
  bool stages_mask;  // Whether the mask has a map.
  bool wants_exact_out;
  bool idles_first;  // The rows that a head's tiles have too many lie before its first query.
  bool looks_ahead;  // A warp of its own then finds short works early. Only for head size 64.
  ScoreRule score_rule;
  Schedule schedule;
  int blocks;
  // Counts the tickets taken after each block's first, from zero. Null where blocks simply stride over them.
  unsigned* taken;
  Additions additions;
  AttentionProblem problem;  // Its results are in the coordinates of windows.
};

struct PagedParameters : Parameters {
  PageTable pages;
  int box_keys;
};

bool is_supported(const AttentionProblem& problem);

// All but the general kernels leave the scale, or the cap, to the softmax, as a call without options does.
bool has_quick_scale(const AttentionInputs& inputs);

int head_size_of(const AttentionInputs& inputs, bool has_options);

// Keys and values come in boxes of `box_keys`.
Parameters make_parameters(const AttentionProblem& problem, const Tiling& tiling, int box_keys,
                           const DeviceInfo& device, Scheduler& scheduler, unsigned* counter,
                           const BiasTable& bias = {});

// The instantiations are spread over several files.
template <class T, int kHeadSize>
void launch_forward(const Queue& queue, Features features, const Parameters& parameters);

template <class T>
void launch_paged(const Queue& queue, int head_size, Features features, const PagedParameters& parameters);

}  // namespace seqkern::cuda::hopper::forward
