// Loads and stores for every element type. `dtype` may be a macro, which leaves one case, or vary at run
// time. Indices count elements from `data`.

// As the C++ enum DType.
#define DTYPE_BOOL 0
#define DTYPE_I8 1
#define DTYPE_U8 2
#define DTYPE_I16 3
#define DTYPE_U16 4
#define DTYPE_I32 5
#define DTYPE_U32 6
#define DTYPE_I64 7
#define DTYPE_U64 8
#define DTYPE_F16 9
#define DTYPE_BF16 10
#define DTYPE_F32 11
#define DTYPE_F64 12
#define DTYPE_F8E4M3 13  // Only attention reads it.

// A constant expression for a constant type, also in #if.
#define SIZE_OF(dtype)                                                         \
  ((dtype) <= DTYPE_U8                                                     ? 1 \
   : (dtype) <= DTYPE_U16 || (dtype) == DTYPE_F16 || (dtype) == DTYPE_BF16 ? 2 \
   : (dtype) <= DTYPE_U32 || (dtype) == DTYPE_F32                          ? 4 \
                                                                           : 8)

#define ELEMENT(T, data, index) (*(global T*)((global char*)(data) + (index) * (long)sizeof(T)))

// Rounds the bits of an f64 to a float, also on a device without doubles. Below the normal floats it gives 0.
INLINE float from_f64(ulong bits) {
#ifdef cl_khr_fp64
  return (float)as_double(bits);
#else
  const ulong magnitude = bits & 0x7FFFFFFFFFFFFFFFUL;
  const long rebased = (long)magnitude - (896L << 52);
  uint rounded = min((rebased + 0x0FFFFFFF + ((rebased >> 29) & 1)) >> 29, 0x7F800000L);
  if (rebased < 1L << 52) rounded = 0;
  if (magnitude > 0x7FF0000000000000UL) rounded = 0x7FC00000;
  return as_float(rounded | (uint)(bits >> 63) << 31);
#endif
}

// Defines these, where N is nothing or 4:
//
//   floatN from_f16N(ushortN), from_bf16N(ushortN); ushortN to_f16N(floatN), to_bf16N(floatN)
//   floatN loadN(data, index, dtype)
//   void storeN(floatN value, data, index, dtype)
//
// Loads and stores take f32, f16, bf16, int8, uint8 and bool. The N elements must be aligned to their whole
// size. All round to nearest, ties to even; integers saturate, and NaN becomes 0.
#define DEFINE_ELEMENTS(N)                                                                           \
  INLINE float##N from_f16##N(ushort##N bits) { return vload_half##N(0, (const half*)&bits); }       \
  INLINE float##N from_bf16##N(ushort##N bits) { return as_float##N(convert_uint##N(bits) << 16); }  \
  INLINE ushort##N to_f16##N(float##N value) {                                                       \
    ushort##N bits;                                                                                  \
    vstore_half##N##_rte(value, 0, (half*)&bits);                                                    \
    return bits;                                                                                     \
  }                                                                                                  \
  INLINE ushort##N to_bf16##N(float##N value) {                                                      \
    const uint##N bits = as_uint##N(value);                                                          \
    const uint##N rounded = (bits + 0x7FFFU + ((bits >> 16) & 1U)) >> 16;                            \
    return convert_ushort##N(select(rounded, (uint##N)(0x7FC0U), isnan(value)));                     \
  }                                                                                                  \
  INLINE float##N rounded_into##N(float##N value, float low, float high) {                           \
    return select(rint(clamp(value, low, high)), (float##N)(0.0f), isnan(value));                    \
  }                                                                                                  \
  INLINE float##N load##N(const global void* data, long index, int dtype) {                          \
    switch (dtype) {                                                                                 \
      case DTYPE_F32: return *(global float##N*)&ELEMENT(float, data, index);                        \
      case DTYPE_F16: return from_f16##N(*(global ushort##N*)&ELEMENT(ushort, data, index));         \
      case DTYPE_BF16: return from_bf16##N(*(global ushort##N*)&ELEMENT(ushort, data, index));       \
      case DTYPE_I8: return convert_float##N(*(global char##N*)&ELEMENT(char, data, index));         \
      default: return convert_float##N(*(global uchar##N*)&ELEMENT(uchar, data, index));             \
    }                                                                                                \
  }                                                                                                  \
  INLINE void store##N(float##N value, global void* data, long index, int dtype) {                   \
    switch (dtype) {                                                                                 \
      case DTYPE_F32: *(global float##N*)&ELEMENT(float, data, index) = value; break;                \
      case DTYPE_F16: *(global ushort##N*)&ELEMENT(ushort, data, index) = to_f16##N(value); break;   \
      case DTYPE_BF16: *(global ushort##N*)&ELEMENT(ushort, data, index) = to_bf16##N(value); break; \
      case DTYPE_I8:                                                                                 \
        *(global char##N*)&ELEMENT(char, data, index) =                                              \
            convert_char##N(rounded_into##N(value, -128.0f, 127.0f));                                \
        break;                                                                                       \
      default:                                                                                       \
        *(global uchar##N*)&ELEMENT(uchar, data, index) =                                            \
            convert_uchar##N(rounded_into##N(value, 0.0f, 255.0f));                                  \
    }                                                                                                \
  }

DEFINE_ELEMENTS()
DEFINE_ELEMENTS(4)

// 1, 2 or 4 aligned words, and zeros. With `reads_ahead` the cache may take the next 256 bytes along.
INLINE uint4 load_words(const global void* address, int words, bool reads_ahead) {
  uint x = 0, y = 0, z = 0, w = 0;
#if HAS_PTX
  if (reads_ahead) {
    if (words == 1) asm("ld.global.L2::256B.u32 %0, [%1];" : "=r"(x) : "l"(address));
    if (words == 2) asm("ld.global.L2::256B.v2.u32 {%0, %1}, [%2];" : "=r"(x), "=r"(y) : "l"(address));
    if (words == 4) {
      asm("ld.global.L2::256B.v4.u32 {%0, %1, %2, %3}, [%4];"
          : "=r"(x), "=r"(y), "=r"(z), "=r"(w)
          : "l"(address));
    }
    return (uint4)(x, y, z, w);
  }
#endif
  return words == 1   ? (uint4)(ELEMENT(uint, address, 0), y, z, w)
         : words == 2 ? (uint4)(ELEMENT(uint2, address, 0), z, w)
                      : ELEMENT(uint4, address, 0);
}

// As `load`, and f64 too.
INLINE float load_real(const global void* data, long index, int dtype) {
  return dtype == DTYPE_F64 ? from_f64(ELEMENT(ulong, data, index)) : load(data, index, dtype);
}

// Any integer type or bool. A uint64 saturates.
INLINE long load_integer(const global void* data, long index, int dtype) {
  switch (dtype) {
    case DTYPE_I8: return ELEMENT(char, data, index);
    case DTYPE_I16: return ELEMENT(short, data, index);
    case DTYPE_U16: return ELEMENT(ushort, data, index);
    case DTYPE_I32: return ELEMENT(int, data, index);
    case DTYPE_U32: return ELEMENT(uint, data, index);
    case DTYPE_I64: return ELEMENT(long, data, index);
    case DTYPE_U64: return min(ELEMENT(ulong, data, index), (ulong)LONG_MAX);
    default: return ELEMENT(uchar, data, index);
  }
}

#ifdef cl_khr_fp64
INLINE double load_double(const global void* data, long index, int dtype) {
  return dtype == DTYPE_F64 ? ELEMENT(double, data, index) : load(data, index, dtype);
}

INLINE void store_double(double value, global void* data, long index, int dtype) {
  if (dtype == DTYPE_F64) {
    ELEMENT(double, data, index) = value;
  } else {
    store((float)(dtype < DTYPE_F16 ? rint(value) : value), data, index, dtype);
  }
}
#endif
