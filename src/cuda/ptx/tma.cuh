// Bulk copies between global and shared memory. One thread issues each. Shared addresses have 32 bits.
#pragma once

#include <cstdint>

#include "cuda/ptx/barriers.cuh"
#include "cuda/ptx/tensor_map.h"

namespace seqkern::cuda::ptx {

// The first element of a box. It may lie outside the tensor: what does reads as zero and is not written.
struct BoxOrigin {
  int batch;
  int head;
  int token;
  int channel;
};

__device__ __forceinline__ void prefetch_map(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map.descriptor) : "memory");
}

// The barrier is credited with the bytes of the whole box.
__device__ __forceinline__ void tma_load(uint32_t to, const TensorMap& map, BoxOrigin from,
                                         Mbarrier& barrier) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3, %4, %5, %6}], [%7];" ::"r"(to),
      "l"(&map.descriptor), "r"(from.channel), "r"(from.token), "r"(from.head * map.head_step),
      "r"(from.batch * map.batch_step + map.batch_shift), "r"(map.lap), "r"(barrier.address())
      : "memory");
}

__device__ __forceinline__ void tma_store(const TensorMap& map, BoxOrigin to, uint32_t from) {
  asm volatile(
      "cp.async.bulk.tensor.5d.global.shared::cta.bulk_group [%0, {%1, %2, %3, %4, %5}], [%6];" ::"l"(
          &map.descriptor),
      "r"(to.channel), "r"(to.token), "r"(to.head), "r"(to.batch + map.batch_shift), "r"(map.lap), "r"(from)
      : "memory");
}

__device__ __forceinline__ void tma_add(const TensorMap& map, BoxOrigin to, uint32_t from) {
  asm volatile(
      "cp.reduce.async.bulk.tensor.5d.global.shared::cta.add.bulk_group [%0, {%1, %2, %3, %4, %5}], [%6];" ::
          "l"(&map.descriptor),
      "r"(to.channel), "r"(to.token), "r"(to.head), "r"(to.batch + map.batch_shift), "r"(map.lap), "r"(from)
      : "memory");
}

// For these two, addresses and sizes are multiples of 16 bytes.
__device__ __forceinline__ void bulk_load(uint32_t to, const void* from, uint32_t bytes, Mbarrier& barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(to),
      "l"(from), "r"(bytes), "r"(barrier.address())
      : "memory");
}

__device__ __forceinline__ void bulk_add(float* to, uint32_t from, uint32_t bytes) {
  asm volatile("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;" ::"l"(to),
               "r"(from), "r"(bytes)
               : "memory");
}

// Closes the group of stores and additions that this thread has issued.
__device__ __forceinline__ void bulk_commit() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

// Waits until all groups but the latest kPending have read their shared memory.
template <int kPending = 0>
__device__ __forceinline__ void bulk_wait_read() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(kPending) : "memory");
}

// Waits until they have written global memory too.
template <int kPending = 0>
__device__ __forceinline__ void bulk_wait_written() {
  asm volatile("cp.async.bulk.wait_group %0;" ::"n"(kPending) : "memory");
}

}  // namespace seqkern::cuda::ptx
