// On Hopper a kernel can start while the one before it in the stream still runs, if its Grid is `early`.
#pragma once

namespace seqkern::cuda::ptx {

// Once all blocks have called this, a next kernel that was launched early may start.
__device__ __forceinline__ void let_next_kernel_start() { asm volatile("griddepcontrol.launch_dependents;"); }

// Some thread of a kernel that was launched early must call this, or its end would not imply the other's.
__device__ __forceinline__ void await_previous_kernel() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

}  // namespace seqkern::cuda::ptx
