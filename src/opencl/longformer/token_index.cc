#include "opencl/longformer/token_index.h"

#include <vector>

namespace seqkern::opencl::longformer {

TokenIndex::TokenIndex(const AttentionInputs& inputs, const TokenRoles& roles, WorkspaceCarver& carver)
    : batch_(inputs.batch),
      length_(inputs.k_len),
      roles_(roles),
      sent_is_global_(room_for(roles.is_global, carver)),
      sent_mask_(room_for(roles.mask, carver)),
      index_(carver.take<int32_t>(batch_, 1 + 2 * length_)) {}

uint8_t* TokenIndex::room_for(const TokenView& table, WorkspaceCarver& carver) const {
  return table && table.first_item.on_host ? carver.take<uint8_t>(batch_, length_) : nullptr;
}

// A table on the host travels as booleans. A floating mask has been checked, and marks a token by 0.
TokenView TokenIndex::on_device(const Queue& queue, const TokenView& table, uint8_t* room) const {
  if (!room) return table;
  std::vector<uint8_t> flags(batch_ * length_);
  for (int64_t item = 0; item < batch_; ++item) {
    const VectorView row = table.item(item);
    for (int64_t token = 0; token < length_; ++token) {
      flags[item * length_ + token] = table.is_floating ? row.real(token) == 0 : row.integer(token) != 0;
    }
  }
  queue.send(room, flags.data(), flags.size());
  return {{room, DType::kBool, false, 1}, length_, false};
}

int32_t* TokenIndex::build(const Queue& queue) const {
  const TokenView is_global = on_device(queue, roles_.is_global, sent_is_global_);
  const TokenView mask = on_device(queue, roles_.mask, sent_mask_);
  const auto group_size = static_cast<int>(lesser(256, queue.device().max_group_size));
  queue.launch(Program("longformer/index_tokens.cl").define("GROUP_SIZE", group_size), "index_tokens",
               {batch_, group_size}, is_global.first_item, is_global.item_bytes, mask.first_item,
               mask.item_bytes, static_cast<int32_t>(length_), roles_.global_q_rows, index_);
  return index_;
}

}  // namespace seqkern::opencl::longformer
