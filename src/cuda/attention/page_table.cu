#include "cuda/attention/page_table.h"

#include "backend/workspace.h"
#include "cuda/launch_following.cuh"
#include "cuda/parcels.h"

namespace seqkern::cuda {
namespace {

constexpr int kThreads = 256;

int64_t entries_to_copy(const AttentionInputs& inputs) {
  const KeyStore& store = inputs.store;
  const bool is_ready = !store.is_paged() || (!store.pages.on_host && store.pages.dtype == DType::kI32);
  return is_ready ? 0 : inputs.batch * (inputs.k_len / store.page_size);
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
  const int64_t count = entries_to_copy(inputs);
  if (count == 0) return;
  KeyStore& store = inputs.store;
  const int64_t columns = count / inputs.batch;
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
