// Longformer attention as back ends receive it: two attention problems, and each token's part in them.
#pragma once

#include <cstdint>

#include "backend/attention_problem.h"

namespace seqkern {

enum class TokenRole : uint8_t {
  kOrdinary,
  kGlobal,
  kPadding,
  // A floating mask that is positive or NaN, or an integer one that is negative. Only on a device: the item's
  // results must be NaN.
  kInvalid
};

// A (batch, token) argument of any type.
struct TokenView {
  VectorView first_item;
  int64_t item_bytes = 0;  // The stride between items.
  bool is_floating = false;

  SEQKERN_INLINE explicit operator bool() const { return static_cast<bool>(first_item); }

  SEQKERN_INLINE VectorView item(int64_t index) const {
    VectorView row = first_item;
    row.data = static_cast<const char*>(row.data) + index * item_bytes;
    return row;
  }
};

struct TokenRoles {
  TokenView is_global;  // Either may be absent.
  TokenView mask;
  // The rows of global_q, which is the length unless it is compact. An item with more global tokens, which is
  // possible only when one of the two arguments is on a device, must be NaN.
  int64_t global_q_rows;
  bool compact_global_q;

  SEQKERN_INLINE TokenRole role(int64_t item, int64_t token) const {
    if (mask && mask.is_floating) {
      const double value = mask.item(item).real(token);
      if (value != 0) return value < 0 ? TokenRole::kPadding : TokenRole::kInvalid;
    } else if (mask) {
      const int64_t value = mask.item(item).integer(token);
      if (value <= 0) return value == 0 ? TokenRole::kPadding : TokenRole::kInvalid;
    }
    return is_global && is_global.item(item).integer(token) != 0 ? TokenRole::kGlobal : TokenRole::kOrdinary;
  }
};

// Both parts have q_len = k_len = S, equal batches, heads and channels, the same out and lse, and no mask,
// cap or vector. Dropout indices use a query's and a key's own positions, wherever they were gathered from. A
// padding row is zero with an lse of -inf, and padding is no row's key.
struct LongformerProblem {
  AttentionProblem ordinary;  // Ordinary rows see its band and the global tokens of its k and v, each once.
  AttentionProblem global;    // Global rows see every key. Its q may be compact.
  TokenRoles roles;
};

// Each gradient that is present is written in full, with zeros in the rows that take no part.
struct LongformerBackwardProblem {
  AttentionBackwardProblem ordinary;
  AttentionBackwardProblem global;
  TokenRoles roles;
  // Without a global twin, both parts have the same tensor as that gradient, which gets their sum.
  bool shares_dq;
  bool shares_dk;
  bool shares_dv;
};

}  // namespace seqkern
