#include "softmax/share.cl"

// As PostOp::Kind.
// clang-format off
enum {
  SUM, PLUS, MINUS, TIMES, OVER, LARGER, SMALLER, GE, GT, LE, LT, EQ, NE, RELU, ELU, LINEAR, CLIP, POWER, SWISH,
  SOFT_RELU, HARD_SIGMOID, HARD_SWISH, MISH, GELU_TANH, GELU_ERF, LOGISTIC, TANH, EXP, LOG, SQRT, SQUARE, ABS, ROUND
};

// A buffer for each post-op: OpenCL 1.2 has no other way to hand a kernel a list of them.
#define FOUR_OPERANDS(each, n) each(n##0), each(n##1), each(n##2), each(n##3)
#define OPERANDS(each)                                                                                \
  FOUR_OPERANDS(each, a), FOUR_OPERANDS(each, b), FOUR_OPERANDS(each, c), FOUR_OPERANDS(each, d), \
  FOUR_OPERANDS(each, e), FOUR_OPERANDS(each, f), FOUR_OPERANDS(each, g), FOUR_OPERANDS(each, h)
// clang-format on

typedef const global char* Operand;

// These pass a NaN on.
INLINE real4 larger(real4 a, real4 b) { return a > b || a != a ? a : b; }
INLINE real4 smaller(real4 a, real4 b) { return a < b || a != a ? a : b; }

INLINE real4 one_if(truth4 condition) { return condition ? (real4)(1) : (real4)(0); }
INLINE real4 hard_sigmoid(real4 v) { return smaller(larger(v, 0), 1); }
INLINE real logistic(real v) { return 1 / (1 + exp(-v)); }
INLINE real softplus(real v) { return fmax(v, (real)0) + log1p(exp(-fabs(v))); }

// The functions whose code is too long to repeat for each element of a vector.
OUT_OF_LINE real long_function(int kind, real v, real a, real b) {
  const real root_of_half = CONSTANT(0.7071067811865476);
  const real root_of_8_over_pi = CONSTANT(1.5957691216057308);
  switch (kind) {
    case OVER: return v / a;
    case ELU: return v > 0 ? v : a * expm1(v);
    case POWER: return a * pow(v, b);
    case SWISH: return v * logistic(a * v);
    case SOFT_RELU: return softplus(a * v) / a;
    case MISH: return v * tanh(softplus(v));
    case GELU_TANH: return v * logistic(root_of_8_over_pi * v * (1 + CONSTANT(0.044715) * v * v));
    case GELU_ERF: return v / 2 * erfc(-v * root_of_half);
    case LOGISTIC: return logistic(v);
    case TANH: return tanh(v);
    case EXP: return exp(v);
    case LOG: return log(v);
    default: return sqrt(v);
  }
}

// Where a post-op has no operand, w is filled with a.
INLINE real4 post_op(int kind, real4 v, real4 w, real a, real b) {
  switch (kind) {
    case SUM: return v + a * w;
    case PLUS: return v + w;
    case MINUS: return v - w;
    case TIMES: return v * w;
    case LARGER: return larger(v, w);
    case SMALLER: return smaller(v, w);
    case GE: return one_if(v >= w);
    case GT: return one_if(v > w);
    case LE: return one_if(v <= w);
    case LT: return one_if(v < w);
    case EQ: return one_if(v == w);
    case NE: return one_if(v != w);
    case RELU: return v > 0 ? v : a * v;
    case LINEAR: return a * v + b;
    case CLIP: return smaller(larger(v, a), b);
    case HARD_SIGMOID: return hard_sigmoid(a * v + b);
    case HARD_SWISH: return v * hard_sigmoid(a * v + b);
    case SQUARE: return v * v;
    case ABS: return fabs(v);
    case ROUND: return rint(v);
    default:
      return (real4)(long_function(kind, v.x, w.x, b), long_function(kind, v.y, w.y, b),
                     long_function(kind, v.z, w.z, b), long_function(kind, v.w, w.w, b));
  }
}

INLINE long operand_offset(const Share* share, const global PostOp* op, int step) {
  const global Geometry* geometry = share->geometry;
  return position(share, step) * op->axis_stride +
         (geometry ? offset_of(share->row, geometry, 0, geometry->row_rank, op->row_strides, 1)
                   : share->outer * op->row_strides[0] + share->inner * op->row_strides[1]);
}

INLINE real4 apply_post_ops(real4 values, const global Table* table, int count, const local Operand* operands,
                            const Share* share, const Cursor* result, int step) {
  NO_UNROLL for (int index = 0; index < count; ++index) {
    const global PostOp* op = &table->post_ops[index];
    const real a = from_bits(op->alpha);
    real4 w = a;
    if (op->has_operand || op->kind == SUM) {
      const bool is_sum = op->kind == SUM;
      const Operand data = is_sum ? result->data : operands[index];
      const int dtype = is_sum ? result->dtype : op->dtype;
      const long offset = is_sum ? offset_at(share, result, step) : operand_offset(share, op, step);
      const long stride = is_sum   ? result->element
                          : ACROSS ? op->row_strides[table->geometry.row_rank - 1]
                                   : op->axis_stride;
      const int wanted = live(share, step);
      w = stride == 1 && wanted == ALL && is_vector(data, offset, dtype)
              ? load_vector(data, offset, dtype)
              : gather(data, dtype, offset, stride, wanted);
    }
    values = post_op(op->kind, values, w, a, from_bits(op->beta));
  }
  return values;
}
