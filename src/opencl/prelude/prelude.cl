// What every program begins with. The host defines IS_GPU and HAS_PTX for all, as in opencl/device.h.
#ifdef cl_khr_fp64
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
#endif

#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("unroll")

// Left to themselves, compilers repeat the rare paths so often that a program takes many seconds.
#define OUT_OF_LINE __attribute__((noinline))
#define NO_UNROLL _Pragma("unroll 1")

// A GPU needs the loop unrolled to keep its arrays in registers, and a CPU's compiler would be slow at that.
#if IS_GPU
#define UNROLL_ON_GPUS UNROLL
#else
#define UNROLL_ON_GPUS NO_UNROLL
#endif

#define GROUP_OF(size) __attribute__((reqd_work_group_size(size, 1, 1)))

INLINE void sync_group(void) { barrier(CLK_LOCAL_MEM_FENCE); }

// NVIDIA's compilers may compute get_global_id in 32 bits.
INLINE long global_item(void) { return (long)get_group_id(0) * get_local_size(0) + get_local_id(0); }

// clang-format off
#include "prelude/elements.cl"
#include "prelude/arguments.cl"
#include "prelude/dropout.cl"
#include "prelude/reductions.cl"
// clang-format on
