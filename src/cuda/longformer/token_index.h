// Each token's role, in the forms that kernels need. It is built on the device, so the host never learns how
// many global tokens there are.
#pragma once

#include <cstdint>

#include "backend/longformer_problem.h"
#include "backend/workspace.h"
#include "cuda/device.h"

namespace seqkern::cuda {

struct TokenIndex {
  static constexpr int kInvalid = -1;
  // Up to this many global tokens fill one tile of the narrow kernels, which Hopper has for them.
  static constexpr int kFewGlobals = 64;
  // Each item's bits go on for at least this many tokens past its end, as padding.
  static constexpr int kSpareTokens = 384;

  int length;
  int words;  // Per item; a multiple of 4. Token t is bit t % 32 of word t / 32.
  uint32_t* padding_bits;
  uint32_t* special_bits;  // Padding or global: every token that is not ordinary.
  uint32_t* invalid_bits;
  int* counts;  // Of global tokens, or kInvalid.
  int* position_lists;
  unsigned* counter;         // Starts at zero, which saves the kernels that follow a launch.
  unsigned* items_with_few;  // Those that have from 1 to kFewGlobals.

  // The length is below 2^30.
  static TokenIndex take(WorkspaceCarver& workspace, int64_t batch, int64_t length) {
    const auto words = static_cast<int>(round_up(length + kSpareTokens, 128) / 32);
    const auto take_bits = [&] { return workspace.take<uint32_t>(batch, words); };
    return {static_cast<int>(length),
            words,
            take_bits(),
            take_bits(),
            take_bits(),
            workspace.take<int>(batch),
            workspace.take<int>(batch, length),
            workspace.take<unsigned>(1),
            workspace.take<unsigned>(1)};
  }

  // All results of an item that is not valid must be NaN. It has no global tokens.
  SEQKERN_INLINE bool is_valid(int64_t item) const { return counts[item] != kInvalid; }
  SEQKERN_INLINE int global_count(int64_t item) const { return counts[item] < 0 ? 0 : counts[item]; }
  SEQKERN_INLINE bool has_many_globals(int64_t item) const { return counts[item] > kFewGlobals; }

  // Those of the global tokens, rising. What follows the last one is undefined.
  SEQKERN_INLINE const int* positions(int64_t item) const { return position_lists + item * length; }

  SEQKERN_INLINE const uint32_t* padding(int64_t item) const { return padding_bits + item * words; }
  SEQKERN_INLINE const uint32_t* special(int64_t item) const { return special_bits + item * words; }
};

// The roles may be on the host, and are then sent as kernel parameters.
void build_token_index(const Queue& queue, const TokenRoles& roles, int64_t batch, const TokenIndex& index);

}  // namespace seqkern::cuda
