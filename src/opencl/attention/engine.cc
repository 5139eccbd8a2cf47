#include "opencl/attention/engine.h"

#include <algorithm>
#include <vector>

#include "core/checker.h"
#include "gpu/reject_f64.h"
#include "opencl/attention/modifier_gradients.h"
#include "opencl/attention/rows.h"

namespace seqkern::opencl::attention {
namespace {

// The kernels count tokens, pages, heads and channels in ints, and add two such counts.
constexpr int64_t kMostOfAnAxis = int64_t{1} << 29;

// Whole chunks are read, and one even of no channels.
int64_t padded_scales(const AttentionInputs& inputs) { return round_up(inputs.head_dim + 1, kRowGroupSize); }

int64_t* room_for(WorkspaceCarver& carver, const VectorView& vector, int64_t count) {
  return carver.take<int64_t>(vector && vector.on_host ? count : 0);
}

int64_t entries_to_send(const AttentionInputs& inputs) {
  const KeyStore& store = inputs.store;
  return store.is_paged() && store.pages.on_host ? inputs.batch * (inputs.k_len / store.page_size) : 0;
}

KeyStore send_pages(const Queue& queue, const AttentionInputs& inputs, int32_t* room) {
  const KeyStore& store = inputs.store;
  std::vector<int32_t> entries(entries_to_send(inputs));
  if (entries.empty()) return store;
  const int64_t row_size = inputs.k_len / store.page_size;
  for (int64_t sequence = 0; sequence < inputs.batch; ++sequence) {
    const VectorView row = store.pages_of(sequence);
    for (int64_t entry = 0; entry < row_size; ++entry)
      entries[sequence * row_size + entry] = static_cast<int32_t>(clamped(row.integer(entry), -1, INT32_MAX));
  }
  queue.send(room, entries.data(), entries.size() * sizeof(int32_t));
  return {
      {room, DType::kI32, false, 1}, row_size * int64_t{sizeof(int32_t)}, store.page_size, store.pool_pages};
}

}  // namespace

void check_supported(const char* operator_name, const AttentionInputs& inputs) {
  gpu::reject_f64(operator_name, "opencl", inputs.dtype);
  const int64_t longest =
      std::max({inputs.batch / inputs.kv_batch * inputs.q_heads, inputs.q_len * inputs.group_size() / 16,
                inputs.packing ? inputs.batch : 0, inputs.q_len, inputs.k_len, inputs.store.pool_pages,
                inputs.head_dim, inputs.value_dim, inputs.distance_bias.reach});
  if (longest > kMostOfAnAxis) {
    Checker{operator_name}.fail<BackendError>(
        "there are ", longest, " tokens, sequences, pages, heads, channels or distances, expected at most ",
        kMostOfAnAxis, " on the opencl back end");
  }
}

Engine::Engine(const DeviceInfo& device, const AttentionInputs& inputs,
               const AttentionBackwardProblem* backward, std::span<const Sweep> sweeps,
               WorkspaceCarver& carver)
    : inputs_(inputs),
      backward_(backward),
      sweeps_(sweeps),
      q_offsets_(room_for(carver, inputs.visibility.q_offsets, inputs.batch)),
      kv_lengths_(room_for(carver, inputs.visibility.kv_lengths, inputs.batch)),
      q_starts_(room_for(carver, inputs.packing.q_starts, inputs.batch + 1)),
      kv_starts_(room_for(carver, inputs.packing.kv_starts, inputs.batch + 1)),
      sinks_(room_for(carver, inputs.sinks, inputs.q_heads)),
      pages_(carver.take<int32_t>(entries_to_send(inputs))),
      maps_(take_mask_maps(inputs, backward != nullptr, carver)),
      sent_scales_(room_for(carver, inputs.channel_scale, inputs.head_dim)),
      scales_(inputs.channel_scale ? carver.take<float>(padded_scales(inputs)) : nullptr),
      query_terms_(backward ? carver.take<float>(inputs.total_queries(), 4 * inputs.q_heads) : nullptr) {
  const Scratch scratch = scratch_of(sweeps, device);
  packed_workers_ = carver.take<int32_t>(scratch.packed_workers);
  partials_ =
      carver.take<float>(greater(scratch.partials, backward ? modifier_partials(*backward, device) : 0));
}

void Engine::run(const Queue& queue, int32_t* token_index) const {
  const Prepared prepared{queue.send(q_offsets_, inputs_.visibility.q_offsets, inputs_.batch),
                          queue.send(kv_lengths_, inputs_.visibility.kv_lengths, inputs_.batch),
                          queue.send(q_starts_, inputs_.packing.q_starts, inputs_.batch + 1),
                          queue.send(kv_starts_, inputs_.packing.kv_starts, inputs_.batch + 1),
                          queue.send(sinks_, inputs_.sinks, inputs_.q_heads),
                          send_pages(queue, inputs_, pages_),
                          maps_,
                          scales_,
                          query_terms_,
                          token_index,
                          packed_workers_,
                          partials_};
  survey_mask(queue, inputs_, maps_);
  if (inputs_.channel_scale) {
    launch_on_rows(queue, "widen_scales", padded_scales(inputs_),
                   queue.send(sent_scales_, inputs_.channel_scale, inputs_.head_dim),
                   static_cast<int32_t>(inputs_.head_dim), scales_);
  }
  if (backward_) {
    const int64_t rows = inputs_.total_queries() * inputs_.q_heads;
    launch_on_rows(queue, "find_query_terms", rows * kRowLanes, backward_->dout, backward_->out,
                   backward_->out_remainder, backward_->lse, backward_->dlse, rows, inputs_.q_heads,
                   inputs_.q_len, static_cast<int32_t>(inputs_.value_dim), query_terms_);
  }
  for (const Sweep& sweep : sweeps_) launch_sweep(queue, sweep, prepared);
  if (!backward_) return;
  launch_modifier_gradients(queue, *backward_, prepared);
  if (backward_->dsinks) {
    launch_on_rows(queue, "sum_sink_gradient", inputs_.q_heads * kRowGroupSize, prepared.sinks, query_terms_,
                   inputs_.total_queries() / inputs_.q_len, inputs_.q_len, backward_->dsinks);
  }
}

}  // namespace seqkern::opencl::attention
