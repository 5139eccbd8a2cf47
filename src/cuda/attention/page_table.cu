#include "cuda/attention/page_table.h"

#include "backend/workspace.h"
#include "cuda/launch_following.cuh"
#include "cuda/parcels.h"

namespace seqkern::cuda {
namespace {

constexpr int kThreads = 256;

int64_t entries_to_copy(const AttentionInputs& inputs) {
  const KeyStore& store = inputs.store;
  const bool is_ready =
      !store.is_paged() || (!store.pages.on_host && store.pages.dtype == DType::kI32 && store.pool_pages > 0);
  return is_ready ? 0 : inputs.batch * (inputs.k_len / store.page_size);
}

// Each few hundred entries from the host take a launch, and tables are often far longer than any sequence.
int64_t most_keys(const AttentionInputs& inputs) {
  const VectorView& lengths = inputs.visibility.kv_lengths;
  if (!lengths.on_host) return inputs.k_len;
  int64_t most = 1;
  for (int64_t item = 0; item < inputs.batch; ++item) most = greater(most, lengths.integer(item));
  return most;
}

SEQKERN_INLINE int32_t narrowed(const KeyStore& store, int64_t columns, int64_t index) {
  return static_cast<int32_t>(
      clamped(store.pages_of(index / columns).integer(index % columns), -1, INT32_MAX));
}

__global__ void __launch_bounds__(kThreads)
    narrow_kernel(const KeyStore store, int64_t columns, int64_t count, int32_t* entries) {
  ptx::follow_previous_kernel();
  const int64_t index = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (index < count) entries[index] = narrowed(store, columns, index);
}

}  // namespace

size_t narrow_pages_size(const AttentionInputs& inputs) {
  WorkspaceCarver carver;
  carver.take<int32_t>(entries_to_copy(inputs));
  return carver.size();
}

void narrow_pages(const Queue& queue, AttentionInputs& inputs, std::byte* workspace) {
  KeyStore& store = inputs.store;
  // In place of what lies outside a tensor, the plain path reads its first element. So it needs one.
  if (store.is_paged() && store.pool_pages == 0) inputs.k.data = inputs.v.data = workspace;
  if (entries_to_copy(inputs) == 0) return;
  const int64_t columns = ceil_div(most_keys(inputs), store.page_size);
  const int64_t count = inputs.batch * columns;
  auto* entries = reinterpret_cast<int32_t*>(workspace);
  if (store.pages.on_host) {
    send_values(queue, entries, count, [&](int64_t index) { return narrowed(store, columns, index); });
  } else {
    launch_following(queue, narrow_kernel, {ceil_div(count, kThreads), kThreads}, store, columns, count,
                     entries);
  }
  store.pages = {entries, DType::kI32, false, 1};
  store.row_bytes = columns * int64_t{sizeof(int32_t)};
}

}  // namespace seqkern::cuda
