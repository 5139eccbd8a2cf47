// Builds the index that token_index.cl describes.
#pragma once

#include <cstdint>

#include "backend/longformer_problem.h"
#include "backend/workspace.h"
#include "opencl/queue.h"

namespace seqkern::opencl::longformer {

class TokenIndex {
 public:
  TokenIndex(const AttentionInputs& inputs, const TokenRoles& roles, WorkspaceCarver& carver);

  int32_t* build(const Queue& queue) const;

 private:
  uint8_t* room_for(const TokenView& table, WorkspaceCarver& carver) const;
  TokenView on_device(const Queue& queue, const TokenView& table, uint8_t* room) const;

  int64_t batch_;
  int64_t length_;
  TokenRoles roles_;
  uint8_t* sent_is_global_;
  uint8_t* sent_mask_;
  int32_t* index_;
};

}  // namespace seqkern::opencl::longformer
