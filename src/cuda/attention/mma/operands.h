// What the forward and the backward both ask about a problem.
#pragma once

#include <cstdint>
#include <type_traits>

#include "backend/attention_problem.h"
#include "cuda/attention/mma/parameters.h"

namespace seqkern::cuda::mma {

// Whether the kernels' 32-bit indices are enough.
bool fits_indices(const AttentionInputs& inputs);

// Whether a tensor is absent, or its rows are made of aligned 16-byte pieces.
template <class Void>
bool has_whole_pieces(const BasicHeadsView<Void>& view, int64_t channels) {
  const int64_t elements = channels | view.batch_stride | view.head_stride | view.token_stride;
  return !view || (view.channel_stride == 1 && channels > 0 && elements * view.element_size % 16 == 0 &&
                   reinterpret_cast<uintptr_t>(view.data) % 16 == 0);
}

// The same for q, k and v; and whether the mask's steps from score to score fit 32 bits.
bool has_fast_layouts(const AttentionInputs& inputs);

// Whether the Ampere path's tiles can hold and move the rows of all tensors.
bool fits_ampere_tiles(const AttentionProblem& problem);
bool fits_ampere_tiles(const AttentionBackwardProblem& problem);

// The most keys that a tile of queries can see.
int64_t key_span(const AttentionInputs& inputs);

// The most splits of the forward's keys whose slots fit its workspace.
int64_t most_splits(const AttentionInputs& inputs);

// How many of the variant's blocks a multiprocessor holds.
int64_t resident_blocks(const Variant& variant, const DeviceInfo& device);

// Whether the rows of out and dout are 16-byte pieces of a 16-bit type.
bool has_terms_in_pieces(const AttentionBackwardProblem& problem);

Variant variant_of(Pass pass, CudaPath path, const AttentionInputs& inputs);

Scaling scaling_of(const AttentionInputs& inputs);

// The work of a pass whose blocks keep `rows` of each key head and write `channels` of each row.
Work work_of(const Variant& variant, const AttentionInputs& inputs, int64_t items, int64_t rows,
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
