// The options that a back end may lack.
#pragma once

#include "backend/attention_problem.h"
#include "core/checker.h"

namespace seqkern {

inline void refuse_missing_options(const char* backend, const AttentionInputs& inputs) {
  const char* option = inputs.has_8_bit_keys()    ? "8-bit keys"
                       : inputs.has_mask_blocks() ? "a mask of blocks"
                       : inputs.distance_bias     ? "distance_bias"
                       : inputs.sinks             ? "sinks"
                                                  : nullptr;
  if (option)
    Checker{"attention"}.fail<BackendError>("the ", backend, " back end has no kernel for ", option);
}

}  // namespace seqkern
