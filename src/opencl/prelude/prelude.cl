// What every program begins with.
#ifdef cl_khr_fp64
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
#endif

#define INLINE static inline __attribute__((always_inline))
#define GROUP_OF(size) __attribute__((reqd_work_group_size(size, 1, 1)))
#define UNROLL _Pragma("unroll")

INLINE void sync_group(void) { barrier(CLK_LOCAL_MEM_FENCE); }

// NVIDIA's compilers may compute get_global_id in 32 bits.
INLINE long global_item(void) { return (long)get_group_id(0) * get_local_size(0) + get_local_id(0); }

// clang-format off
#include "prelude/elements.cl"
#include "prelude/arguments.cl"
#include "prelude/dropout.cl"
#include "prelude/reductions.cl"
// clang-format on
