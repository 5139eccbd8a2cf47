// Four elements at a time, between memory and the type of the arithmetic. select.cc defines:
//
//   TYPE     of all tensors, or of the arithmetic if GENERAL
//   GENERAL  any types, geometry and features; otherwise a simple geometry and only the host's scales
//   ACROSS   as SoftmaxTiling::across
//   WHOLE    every vector of the source, gradient and result is aligned, in one piece and all live
//   GROUP    the group's size
//   BATCH    the vectors of an input that a work-item loads together

#if TYPE == DTYPE_F64
typedef double real;
typedef double4 real4;
typedef long4 truth4;
#define REAL_MAX DBL_MAX
#define CONSTANT(number) number
#define from_bits as_double
#define load_element load_double
#define store_element store_double

INLINE real4 load_vector(const global char* data, long index, int dtype) {
  if (dtype != DTYPE_F64) return convert_double4(load4(data, index, dtype));
  const global double2* halves = (const global double2*)&ELEMENT(double, data, index);
  return (real4)(halves[0], halves[1]);
}

INLINE void store_vector(real4 values, global char* data, long index, int dtype) {
  if (dtype == DTYPE_F64) {
    global double2* halves = (global double2*)&ELEMENT(double, data, index);
    halves[0] = values.lo;
    halves[1] = values.hi;
  } else {
    store4(convert_float4(dtype < DTYPE_F16 ? rint(values) : values), data, index, dtype);
  }
}
#else
typedef float real;
typedef float4 real4;
typedef int4 truth4;
#define REAL_MAX FLT_MAX
#define CONSTANT(number) number##f
#define from_bits from_f64
#define load_element load_real
#define store_element store
#define load_vector load4
#define store_vector store4
#endif

#if HAS_PTX && TYPE != DTYPE_F64
#define power_of_2 native_exp2  // NVIDIA's is good to 2 ulp.
#else
#define power_of_2 exp2
#endif

// The second pass of a general kernel is too long to repeat for a batch, so it reads each vector again.
#define KEPT (GENERAL ? 1 : BATCH)

#define LOG2_E CONSTANT(1.4426950408889634)
#define KNOWN(dtype) (GENERAL ? (dtype) : TYPE)

// Sets of elements are bits.
#define ALL 15

INLINE real4 only(int wanted, real4 values, real otherwise) {
  return ((truth4)(1, 2, 4, 8) & (truth4)(wanted)) != 0 ? values : (real4)(otherwise);
}

// Whether load_vector and store_vector take the four elements from `index` on.
INLINE bool is_vector(const global char* data, long index, int dtype) {
  const size_t address = (size_t)data + index * SIZE_OF(dtype);
  return (dtype != DTYPE_F64 || TYPE == DTYPE_F64) && (address & (4 * SIZE_OF(dtype) - 1) & 15) == 0;
}

// The `wanted` elements of those at index + i * stride. The others are not touched, and read as 0.
INLINE real4 gather(const global char* data, int dtype, long index, long stride, int wanted) {
  real element[4];
  for (int i = 0; i < 4; ++i)
    element[i] = wanted >> i & 1 ? load_element(data, index + i * stride, dtype) : 0;
  return (real4)(element[0], element[1], element[2], element[3]);
}

INLINE void scatter(real4 values, global char* data, int dtype, long index, long stride, int wanted) {
  const real element[] = {values.x, values.y, values.z, values.w};
  for (int i = 0; i < 4; ++i) {
    if (wanted >> i & 1) store_element(element[i], data, index + i * stride, dtype);
  }
}

// A vector as it is loaded. Converting it later lets the loads of a batch all be under way at once.
#if !GENERAL && TYPE != DTYPE_F32
typedef uint2 Loaded;
#define load_unconverted(data, index, dtype) (*(const global uint2*)&ELEMENT(ushort, data, index))
INLINE Loaded gather_unconverted(const global char* data, int dtype, long index, long stride, int wanted) {
  ushort element[4];
  for (int i = 0; i < 4; ++i) element[i] = wanted >> i & 1 ? ELEMENT(ushort, data, index + i * stride) : 0;
  return as_uint2((ushort4)(element[0], element[1], element[2], element[3]));
}
#define converted(bits) (TYPE == DTYPE_F16 ? from_f164(as_ushort4(bits)) : from_bf164(as_ushort4(bits)))
#else
typedef real4 Loaded;
#define load_unconverted load_vector
#define gather_unconverted gather
#define converted(values) (values)
#endif
