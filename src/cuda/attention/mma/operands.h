// What the forward and the backward both ask about a problem.
#pragma once

#include <cstdint>
#include <type_traits>

#include "backend/attention_problem.h"
#include "cuda/attention/mma/parameters.h"
#include "cuda/attention/pieces.h"

namespace seqkern::cuda::mma {

// Whether the kernels' 32-bit indices are enough.
bool fits_indices(const AttentionInputs& inputs);

inline bool is_wide(const AttentionInputs& inputs) {
  return greater(inputs.head_dim, inputs.value_dim) > kMostTileChannels;
}

// Whether the Ampere path's tiles can hold and move the rows of all tensors.
bool fits_ampere_layouts(const AttentionProblem& problem);
bool fits_ampere_layouts(const AttentionBackwardProblem& problem);

// The same, and whether they can hold the queries once scaled: only f32 can with a scale per channel.
template <class Problem>
bool fits_ampere_tiles(const Problem& problem) {
  return fits_ampere_layouts(problem) && has_quick_cap(problem) &&
         (!problem.channel_scale || problem.dtype == DType::kF32);
}

// The most keys that a tile of queries can see.
int64_t key_span(const AttentionInputs& inputs);

// How many of the variant's blocks a multiprocessor holds.
int64_t resident_blocks(const Variant& variant, const DeviceInfo& device);

Variant variant_of(Pass pass, CudaPath path, const AttentionInputs& inputs);

// The cut of a pass whose blocks keep the queries of a group of heads, or the keys of one.
Cut cut_of(const AttentionInputs& inputs, Side side, int tile_rows);

// The grid of a pass that writes `channels` of each row.
Blocks blocks_of(const Variant& variant, const AttentionInputs& inputs, const Schedule& schedule,
                 int64_t channels);

// The same, scheduled by the variant's tiles.
Blocks blocks_of(const Variant& variant, const AttentionInputs& inputs, Scheduler& scheduler, Side side,
                 int64_t channels);

// Calls visit(std::integral_constant<Format, format>).
template <class Visit>
void with_format(Format format, Visit visit) {
  switch (format) {
    case Format::kF16: return visit(std::integral_constant<Format, Format::kF16>{});
    case Format::kBF16: return visit(std::integral_constant<Format, Format::kBF16>{});
    case Format::kF32: return visit(std::integral_constant<Format, Format::kF32>{});
    case Format::kPlain: return visit(std::integral_constant<Format, Format::kPlain>{});
  }
}

}  // namespace seqkern::cuda::mma
