// Longformer on the mma.sync loops. Every pass pairs a side of consecutive tokens with one that is
// consecutive or gathered.
#pragma once

#include "cuda/attention/mma/parameters.h"
#include "cuda/longformer/token_index.h"

namespace seqkern::cuda::longformer {

// The Ampere path has no larger tiles for Longformer.
inline constexpr int kMostChannels = 128;

struct TokenPass {
  TokenIndex index;
  // A pass for the ordinary rows leaves global tokens and padding out of its consecutive ones.
  bool is_ordinary = false;
  bool gathers_rows = false;    // Rows are the global tokens, and not all tokens.
  bool visits_tokens = false;   // Columns are first the tokens within `reach` of a row,
  bool visits_globals = false;  // and then the global ones.
  int reach = 0;
  bool compact_q = false;
  bool adds_dk = false;  // To what the gradient holds.
  bool adds_dv = false;
  // An item with another number of global tokens is left to another pass.
  int fewest_globals = 0;
  int most_globals = INT32_MAX;

  SEQKERN_INLINE int row_count(int item) const {
    const int globals = index.global_count(item);
    if (globals < fewest_globals || globals > most_globals) return 0;
    return gathers_rows ? globals : index.length;
  }
};

// The host does not know the number of gathered rows, and gives each head a fixed number of blocks. If these
// are enough, they share out the columns of each tile of rows. Otherwise they take turns at the tiles.
SEQKERN_INLINE int split_count(int blocks, int rows, int tile_rows) {
  const int tiles = (rows + tile_rows - 1) / tile_rows;
  return tiles > 0 && tiles < blocks ? blocks / tiles : 1;
}

// Each format has a file of its own.
template <mma::Format kFormat>
void launch_forward(const Queue& queue, const mma::Variant& variant, const mma::ForwardParameters& parameters,
                    const TokenPass& pass);

template <mma::Format kFormat>
void launch_backward(const Queue& queue, const mma::Variant& variant,
                     const mma::BackwardParameters& parameters, const TokenPass& pass);

}  // namespace seqkern::cuda::longformer
