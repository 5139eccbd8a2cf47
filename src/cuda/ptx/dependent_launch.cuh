// On Hopper a kernel can start while the one before it in the stream still runs, if its Grid is `early`. In
// code for older devices, which must not be launched so, these do nothing.
#pragma once

namespace seqkern::cuda::ptx {

// Once all blocks have called this, a next kernel that was launched early may start.
__device__ __forceinline__ void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Some thread of a kernel that was launched early must call this, or its end would not imply the other's.
__device__ __forceinline__ void await_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// For a kernel that is early only to hide its launch. Every thread calls this before it touches memory.
__device__ __forceinline__ void follow_previous_kernel() {
  await_previous_kernel();
  let_next_kernel_start();
}

}  // namespace seqkern::cuda::ptx
