// How the engine's code is laid out. A STEP has no barrier. A GPU needs it inlined and its loops unrolled, to
// keep the sums in registers. A CPU's compiler, which turns all that lies between barriers into loops over
// the work-items, is many times quicker with a call, and so is its code.
#if IS_GPU
#define STEP INLINE
#define UNROLL_BY_8 _Pragma("unroll 8")
#else
#define STEP OUT_OF_LINE
#define UNROLL_BY_8 NO_UNROLL
#endif

// For a type that the host leaves open when it compiles a program.
#define ANY_TYPE DTYPE_BOOL
