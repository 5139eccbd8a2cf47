// What the host hands to the forward kernel.
#pragma once

#include <cstdint>

#include "backend/attention_problem.h"
#include "cuda/attention/hopper/forward/tiling.h"
#include "cuda/device.h"
#include "cuda/longformer/companion.h"
#include "cuda/ptx/tensor_map.h"

namespace seqkern::cuda::hopper::forward {

// The order in which blocks take the tiles of queries. The heads of all items are cut into sections whose
// keys and values stay in L2. Within a section the last queries, which see the most keys when causal, come
// first.
struct Schedule {
  int query_tiles;        // Per head.
  int tiles;              // In all.
  int rows_before_first;  // The first tile starts this far before the first query.
  int section_heads;
  int blocks;
  // Counts the tiles taken after each block's first, from zero. Null where blocks simply stride over the
  // tiles.
  unsigned* taken;
};

struct Parameters {
  ptx::TensorMap q;
  ptx::TensorMap k;
  ptx::TensorMap v;
  ptx::TensorMap out;
  ptx::TensorMap mask;
  bool stages_mask;  // Whether the mask has a map.
  float scale;
  float cap;
  float damping;
  bool wants_exact_out;
  Schedule schedule;
  AttentionProblem problem;
  TokenIndex tokens;  // These two for Longformer.
  Division division;
};

// The instantiations are spread over several files.
template <DType kDType, int kHeadSize>
void launch_forward(const Queue& queue, Variant variant, const Parameters& parameters);

}  // namespace seqkern::cuda::hopper::forward
