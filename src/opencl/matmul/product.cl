// What the matmul kernels share. OPERAND_SIZE is the bytes of an operand's element: 4 for f32, 2 for f16 and
// bf16, and 1 for int8 and uint8.

// The size of work-group that every device has.
#define SMALL_GROUP 64

// A floating sum starts from zero again after so many terms. Even equal ones then stay within f32's bound.
#define RUN_TERMS 512

// As in gpu/matmul/loops.h and plans.h.
#define OUTER_LOOPS 6

typedef struct {
  long x, y, out, scale;
} Offsets;

typedef struct {
  long value;
  ulong multiplier;
  long shift;
} LoopSize;

typedef struct {
  LoopSize size;
  Offsets stride;
} Loop;

typedef struct {
  Loop inner;
  long count, first, last;
} LoopNest;

typedef struct {
  LoopNest batches, rows, columns, depth;
  Loop outer[OUTER_LOOPS];
} Loops;

typedef struct {
  long quad_stride, element_stride, along_depth, by_vectors;
} QuadReading;

typedef struct {
  QuadReading x, y;
  long stores_vectors;
} QuadAccess;

// As in select.cc.
typedef struct {
  Loops loops;
  long steps_per_part, part_stride;
  int x_dtype, y_dtype, out_dtype;
  int scales_terms, scales_sums;
  float scale;
} Product;

#if OPERAND_SIZE == 1
typedef int Sum;
typedef int4 Sum4;
typedef uchar Bits;
typedef uchar4 Bits4;

INLINE Sum4 widened(Bits4 bits, int dtype) {
  return convert_int4(as_char4(bits)) & (dtype == DTYPE_U8 ? 0xFF : -1);
}
#define MULTIPLY_ADD mad24
#define AS_BITS4(words) as_uchar4((words).x)
#else
typedef float Sum;
typedef float4 Sum4;
#define MULTIPLY_ADD(a, b, c) ((a) * (b) + (c))
#if OPERAND_SIZE == 2
typedef ushort Bits;
typedef ushort4 Bits4;
#define AS_BITS4(words) as_ushort4((words).lo)

INLINE Sum4 widened(Bits4 bits, int dtype) { return dtype == DTYPE_F16 ? from_f164(bits) : from_bf164(bits); }
#else
typedef float Bits;
typedef float4 Bits4;
#define AS_BITS4 as_float4

INLINE Sum4 widened(Bits4 bits, int dtype) { return bits; }
#endif
#endif

// Divides `index` by a size, and returns the remainder.
INLINE long take_place(long* index, LoopSize size) {
  const ulong whole = *index;
  *index = (mul_hi(whole, size.multiplier) + whole) >> size.shift;
  return whole - *index * size.value;
}

INLINE Offsets moved(Offsets from, Offsets stride, long times) {
  const Offsets to = {from.x + stride.x * times, from.y + stride.y * times, from.out + stride.out * times,
                      from.scale + stride.scale * times};
  return to;
}

INLINE Offsets no_offsets(void) {
  const Offsets none = {0, 0, 0, 0};
  return none;
}

// Adds the offsets of a nest's flat index.
INLINE Offsets moved_in(Offsets from, const Loops* loops, const LoopNest* nest, long index) {
  if (nest->first == nest->last) return moved(from, nest->inner.stride, index);
  from = moved(from, nest->inner.stride, take_place(&index, nest->inner.size));
  // An index that is not a constant would make every work-item copy the loops to its private memory.
  UNROLL_ON_GPUS for (int axis = 0; axis < OUTER_LOOPS; ++axis) {
    if (axis < nest->first || axis >= nest->last) continue;
    from = moved(from, loops->outer[axis].stride, take_place(&index, loops->outer[axis].size));
  }
  return from;
}

INLINE float scale_at(Vector scales, long offset) { return load_real(scales.data, offset, scales.dtype); }

INLINE float scale_of_sum(const Product* product, Vector scales, Offsets at) {
  return product->scales_sums ? scale_at(scales, at.scale) : product->scale;
}

INLINE void store_sum(const Product* product, global void* out, Vector scales, Offsets at, Sum sum) {
  if (OPERAND_SIZE == 1 && product->out_dtype == DTYPE_I32) {
    ELEMENT(int, out, at.out) = sum;
  } else {
    store((float)sum * scale_of_sum(product, scales, at), out, at.out, product->out_dtype);
  }
}

// Those from `count` on are zero.
INLINE float4 four_scales(Vector scales, long offset, long stride, int count) {
  float4 factors = 0;
  NO_UNROLL for (int index = 0; index < 4; ++index) {
    factors = (float4)(factors.yzw, index < count ? scale_at(scales, offset + index * stride) : 0);
  }
  return factors;
}

// The first `count` of four neighbouring columns.
INLINE void store_quad(const Product* product, global void* out, Vector scales, Offsets at, Sum4 sums,
                       int count, bool by_vectors) {
  const Offsets step = product->loops.columns.inner.stride;
  if (by_vectors && product->out_dtype != DTYPE_I32) {
    const float4 factors =
        product->scales_sums ? four_scales(scales, at.scale, step.scale, 4) : product->scale;
    store4(convert_float4(sums) * factors, out, at.out, product->out_dtype);
    return;
  }
  NO_UNROLL for (int column = 0; column < count; ++column, sums = sums.yzwx) {
    store_sum(product, out, scales, moved(at, step, column), sums.x);
  }
}
