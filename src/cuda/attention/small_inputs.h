// Small vectors that the caller keeps on the host, such as lengths, are sent to the front of the workspace.
#pragma once

#include <cstddef>

#include "backend/attention_problem.h"
#include "cuda/device.h"

namespace seqkern::cuda {

// The bytes of workspace that they take.
size_t small_inputs_size(const AttentionInputs& inputs);

// Points `inputs` at the copies.
void send_small_inputs(const Queue& queue, AttentionInputs& inputs, std::byte* workspace);

}  // namespace seqkern::cuda
