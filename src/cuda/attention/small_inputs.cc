#include "cuda/attention/small_inputs.h"

#include <bit>

#include "backend/workspace.h"
#include "cuda/parcels.h"

namespace seqkern::cuda {
namespace {

// Every value takes a word, as an i64 or an f64.
void send(const Queue& queue, VectorView& vector, int64_t count, uint64_t* destination) {
  const bool floating = is_floating(vector.dtype);
  send_values(queue, destination, count, [&](int64_t index) {
    return floating ? std::bit_cast<uint64_t>(vector.real(index))
                    : static_cast<uint64_t>(vector.integer(index));
  });
  vector = {destination, floating ? DType::kF64 : DType::kI64, false, 1};
}

template <class Inputs, class Visit>
void for_each_on_host(Inputs& inputs, Visit visit) {
  const auto visit_if_on_host = [&](auto& vector, int64_t count) {
    if (vector && vector.on_host && count > 0) visit(vector, count);
  };
  visit_if_on_host(inputs.channel_scale, inputs.head_dim);
  visit_if_on_host(inputs.sinks, inputs.q_heads);
  visit_if_on_host(inputs.visibility.q_offsets, inputs.batch);
  visit_if_on_host(inputs.visibility.kv_lengths, inputs.batch);
  visit_if_on_host(inputs.packing.q_starts, inputs.batch + 1);
  visit_if_on_host(inputs.packing.kv_starts, inputs.batch + 1);
}

}  // namespace

size_t small_inputs_size(const AttentionInputs& inputs) {
  WorkspaceCarver carver;
  for_each_on_host(inputs, [&](const VectorView&, int64_t count) { carver.take<uint64_t>(count); });
  return carver.size();
}

void send_small_inputs(const Queue& queue, AttentionInputs& inputs, std::byte* workspace) {
  WorkspaceCarver carver(workspace);
  for_each_on_host(inputs, [&](VectorView& vector, int64_t count) {
    send(queue, vector, count, carver.take<uint64_t>(count));
  });
}

}  // namespace seqkern::cuda
