// What the host tells a kernel. select.cc has the other side of each struct.
#include "softmax/vectors.cl"

// In elements, for a simple geometry; `element` and `advance` for any.
typedef struct {
  long outer, inner, axis;
  long element;  // From one element of a vector to the next.
  long advance;  // From one of a work-item's vectors to the next.
} Strides;

#define PHASE_WHOLE 0
#define PHASE_SUMMARISE 1
#define PHASE_FINISH 2

typedef struct {
  Strides source, second, result, index;  // The second tensor is the forward's mask, or the gradient.
  long rows, length, padded_length;
  ulong scales[3];  // The bits of f64s: logit, src, dst.
  int scale_types[3];
  int source_type, second_type, result_type;
  int is_simple, inner_size;
  int rows_first, most_early, has_advance;
  int span_bits, row_lane_bits, axis_lane_bits;
  int parts, part_length, phase;
  int log, inf_as_zero, post_op_count;
  int in_f64, has_twin;
} Plan;

// Indices of SoftmaxOffsets.
#define SOURCE 0
#define GRADIENT 1
#define RESULT 2
#define MASK 3
#define INDEX 4

typedef struct {
  long size, stride[5];
  int limit;
  long logical_step;
} Dimension;

typedef struct {
  uchar shape;
  long rows, length, padded_length;
  int row_rank, rank;
  Dimension dimensions[9];
  int limit_count;
  long limits[4];
} Geometry;

typedef struct {
  uchar kind, dtype;
  ulong alpha, beta;
  ulong has_operand;
  long axis_stride, row_strides[7];
} PostOp;

// It is in the workspace, and only for post-ops or a geometry that is not simple.
typedef struct {
  Geometry geometry;
  PostOp post_ops[32];
} Table;

// The scales and dropout's probability, as the kernels apply them.
typedef struct {
  real logit, before_post_ops, after_post_ops;
  bool drops;
} Factors;

#if GENERAL
#define FEATURES READ_ONLY(table), READ_ONLY(logit), READ_ONLY(src), READ_ONLY(dst), DROPOUT(dropout)
#define AS_TABLE AS_POINTER(const Table, table)
#define SCALE(name, i)                                                                \
  (name##_buffer ? load_element(AS_POINTER(const char, name), 0, plan.scale_types[i]) \
                 : from_bits(plan.scales[i]))
// A device without f64 runs that twin in f32, only to write NaN.
#define AS_FACTORS                                                                                  \
  make_factors(SCALE(logit, 0), SCALE(src, 1), plan.in_f64&& TYPE != DTYPE_F64 ? 0 : SCALE(dst, 2), \
               AS_SCALAR(float, dropout_p))

// As in SoftmaxCommon.
#define EXPONENT_SIZE(name, i) \
  exponent_size(name##_buffer ? AS_POINTER(const char, name) : 0, plan.scale_types[i], plan.scales[i])
#define IS_LEFT_TO_TWIN \
  (plan.has_twin &&     \
   (EXPONENT_SIZE(logit, 0) + EXPONENT_SIZE(src, 1) + EXPONENT_SIZE(dst, 2) > 100) != plan.in_f64)

// Of the element at `data`, or else of the f64 with these bits.
INLINE int exponent_size(const global char* data, int dtype, ulong bits) {
  if (data && dtype != DTYPE_F64) {
    const uint magnitude = as_uint(load(data, 0, dtype)) << 1;
    return magnitude == 0 ? 0 : abs((int)(magnitude >> 24) - 127);
  }
  const ulong magnitude = (data ? ELEMENT(ulong, data, 0) : bits) << 1;
  return magnitude == 0 ? 0 : abs((int)(magnitude >> 53) - 1023);
}

INLINE Factors make_factors(real logit, real source, real divisor, real p) {
  const bool valid = divisor != 0 && p >= 0 && p <= 1;
  const Factors factors = {logit, source, !valid ? NAN : p < 1 ? 1 / ((1 - p) * divisor) : 0, valid && p > 0};
  return factors;
}
#else
#define FEATURES float logit_factor, float result_factor
#define AS_TABLE 0
#define IS_LEFT_TO_TWIN false
#define AS_FACTORS \
  { logit_factor, result_factor, 1, false }
#endif
