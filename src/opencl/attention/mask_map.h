// A byte for each cell of a mask, which says whether it shows anything and whether it changes any score. The
// sweeps pass over hidden cells, and do not read the mask in those that it leaves as they are.
#pragma once

#include <cstdint>

#include "backend/attention_problem.h"
#include "backend/workspace.h"
#include "opencl/queue.h"

namespace seqkern::opencl::attention {

// The cells of each head and item that has a mask of its own, in lines along a sweep's columns.
struct MaskMap {
  struct Shape {
    int32_t cell_rows;  // These two are in tokens.
    int32_t cell_columns;
    int32_t lines;
    int32_t line_words;  // Of eight cells.
  };

  uint64_t* words = nullptr;
  Shape shape = {};
};

struct MaskMaps {
  MaskMap by_queries;
  MaskMap by_keys;  // Its transpose, which has words only in the backward.
};

// Both of these do nothing without a mask.
MaskMaps take_mask_maps(const AttentionInputs& inputs, bool is_backward, WorkspaceCarver& carver);
void survey_mask(const Queue& queue, const AttentionInputs& inputs, const MaskMaps& maps);

}  // namespace seqkern::opencl::attention
