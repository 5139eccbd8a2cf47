// The kernels of backend/loss_problem.h, with the arithmetic of backend/loss_rules.h.
// The host defines GROUP_SIZE and COPIED_EACH.

// A logit must have the same bits in both passes, and so not be fused with the subtraction of the largest.
#pragma OPENCL FP_CONTRACT OFF

#define IGNORED (-1)
#define OUTSIDE (-2)

typedef struct {
  long rank, sizes[7], strides[7];
} TokenAxes;

typedef struct {
  long token, label;
} LossRow;

INLINE long token_offset(const TokenAxes* axes, long token) {
  long sum = 0;
  NO_UNROLL for (int axis = 0; axis + 1 < axes->rank; ++axis) {
    sum += token % axes->sizes[axis] * axes->strides[axis];
    token /= axes->sizes[axis];
  }
  return axes->rank > 0 ? sum + token * axes->strides[axes->rank - 1] : 0;
}

typedef struct {
  TokenAxes label_axes, dloss_axes;
  long rows, first_token, tokens, classes, ignore_index, divisor;
  float lift;
  float factor;  // Over the lift.
} Weighing;

INLINE LossRow row_of(const Weighing* work, Vector labels, long token) {
  const long label = token < work->tokens ? vector_integer(labels, token_offset(&work->label_axes, token))
                                          : work->ignore_index;
  const LossRow row = {token, label == work->ignore_index           ? IGNORED
                              : label >= 0 && label < work->classes ? label
                                                                    : OUTSIDE};
  return row;
}

// Without labels, the table has been sent.
kernel GROUP_OF(GROUP_SIZE) void weigh(Weighing work, VECTOR(labels), VECTOR(dloss), BUFFER(table),
                                       BUFFER(weights), BUFFER(loss_scale), BUFFER(gradient_scale)) {
  local float scratch[GROUP_SIZE];
  const int item = get_local_id(0);
  global LossRow* table = AS_POINTER(LossRow, table);
  global float* weights = AS_POINTER(float, weights);
  float largest = 0;
  for (long row = item; row < work.rows; row += GROUP_SIZE) {
    if (labels_buffer) table[row] = row_of(&work, AS_VECTOR(labels), work.first_token + row);
    float weight = table[row].label == IGNORED ? 0 : 1;
    if (weight != 0 && dloss_buffer)
      weight = vector_real(AS_VECTOR(dloss), token_offset(&work.dloss_axes, table[row].token));
    weights[row] = weight;
    if (isfinite(weight)) largest = fmax(largest, fabs(weight));
  }
  largest = group_max(largest, GROUP_SIZE, scratch);
  const float unit = largest > 0 ? largest : 1;
  for (long row = item; row < work.rows; row += GROUP_SIZE) weights[row] = weights[row] / unit * work.lift;

  const bool counts = work.divisor == 0 && work.first_token == 0;
  long kept = 0;
  for (long token = item; counts && token < work.tokens; token += GROUP_SIZE)
    kept += row_of(&work, AS_VECTOR(labels), token).label != IGNORED;
  const float divisor = group_sum(kept, GROUP_SIZE, scratch) + work.divisor;
  if (item != 0) return;
  global float* loss_scale = AS_POINTER(float, loss_scale);
  if (counts || work.divisor > 0) *loss_scale = divisor > 0 ? 1 / divisor : 1;
  *AS_POINTER(float, gradient_scale) = unit * *loss_scale * work.factor;
}

typedef struct {
  long classes, pitch;
  float scale;  // Over the cap, if there is one.
  float cap, smoothing;
  int dtype;
} Rules;

// Four logits after the bias, the scale and the cap.
INLINE float4 logits_at(const Rules* rules, const global float* products, const global float* bias,
                        long first) {
  float4 logits = load4(products, first, DTYPE_F32);
  if (bias) logits += load4(bias, first, DTYPE_F32);
  logits *= rules->scale;
  return rules->cap > 0 ? rules->cap * tanh(logits) : logits;
}

INLINE int4 lanes_below(long count) { return (int4)(0, 1, 2, 3) < (int)clamp(count, 0L, 4L); }
INLINE int4 lane_at(long place) { return (int4)(0, 1, 2, 3) == (int)clamp(place, -1L, 4L); }
INLINE float sum_of(float4 values) { return (values.x + values.y) + (values.z + values.w); }

// A group takes a row, which it reads twice and writes once.
kernel GROUP_OF(GROUP_SIZE) void find_losses(Rules rules, int wants_gradients, BUFFER(logits), BUFFER(bias),
                                             BUFFER(table), BUFFER(weights), BUFFER(losses)) {
  local float scratch[GROUP_SIZE];
  const long row = get_group_id(0);
  const long label = AS_POINTER(LossRow, table)[row].label;
  global float* products = AS_POINTER(float, logits) + row * rules.pitch;
  const global float* bias = bias_buffer ? AS_POINTER(float, bias) : 0;
  const float4 zeros = 0;
  const bool has_slope = rules.cap > 0 && label >= 0;
  const float stretch = has_slope ? cosh((products[label] + (bias ? bias[label] : 0)) * rules.scale) : 1;

  // A finite top keeps runs of -inf from giving NaN.
  float own_top = -FLT_MAX;
  float4 rests = 0;
  float4 sums = 0;
  float own_label = label == OUTSIDE ? NAN : 0;
  const long end = label == IGNORED ? 0 : rules.classes;
  for (long first = 4 * get_local_id(0); first < end; first += 4 * GROUP_SIZE) {
    const int4 exists = lanes_below(end - first);
    const int4 is_label = lane_at(label - first);
    const float4 logits = select((float4)(-INFINITY), logits_at(&rules, products, bias, first), exists);
    const float top = fmax(own_top, fmax(fmax(logits.x, logits.y), fmax(logits.z, logits.w)));
    if (top > own_top) rests *= exp(own_top - top);
    own_top = top;
    rests += select(exp(logits - top), zeros, is_label);
    sums += select(zeros, logits, exists);
    own_label += sum_of(select(zeros, logits, is_label));
  }
  const float top = group_max(own_top, GROUP_SIZE, scratch);
  const float rest = group_sum(sum_of(rests) * exp(own_top - top), GROUP_SIZE, scratch);
  const float sum = group_sum(sum_of(sums), GROUP_SIZE, scratch);
  const float at_label = group_sum(own_label, GROUP_SIZE, scratch);

  const float weight = AS_POINTER(float, weights)[row];
  const float own = exp(at_label - top);
  float loss = log1p(rest + (own - 1)) + (1 - rules.smoothing) * (top - at_label);
  if (rules.smoothing > 0) loss += rules.smoothing * (top - sum / rules.classes);
  if (get_local_id(0) == 0) AS_POINTER(float, losses)[row] = label == IGNORED ? 0 : loss;
  const float factor = weight / (rest + own);
  const float offset = -weight * rules.smoothing / rules.classes;
  const float excess =
      own > rest ? weight * rules.smoothing - factor * rest : factor * own - weight * (1 - rules.smoothing);
  const float4 labelled = (excess + offset) / (stretch * stretch);

  for (long start = 0; start < (wants_gradients ? rules.classes : 0); start += 4 * GROUP_SIZE) {
    const long first = start + 4 * get_local_id(0);
    float4 gradients = 0;
    if (first < end) {
      const float4 logits = logits_at(&rules, products, bias, first);
      const float4 tanhs = rules.cap > 0 ? logits / rules.cap : zeros;
      gradients = (factor * exp(logits - top) + offset) * (1 - tanhs * tanhs);
      gradients = select(gradients, labelled, lane_at(label - first));
    }
    // Narrower gradients overwrite logits of other work-items, though none beyond this step's.
    barrier(CLK_GLOBAL_MEM_FENCE);
    if (first < rules.classes) store4(gradients, products, first, rules.dtype);
  }
}

typedef struct {
  TokenAxes axes;
  long channel_stride, dtype;
} RowsLayout;

// Null for a row that is missing.
INLINE global char* find_row(global char* data, const global LossRow* table, const RowsLayout* layout,
                             long row) {
  if (!data || (table && table[row].label == IGNORED)) return 0;
  return data + token_offset(&layout->axes, table ? table[row].token : row) * SIZE_OF(layout->dtype);
}

#define ROWS(name) BUFFER(name), BUFFER(name##_table), RowsLayout name
#define ROW_OF(name, row)                              \
  find_row(name##_buffer ? AS_POINTER(char, name) : 0, \
           name##_table_buffer ? AS_POINTER(LossRow, name##_table) : 0, &name, row)

// A group takes one of a row's pieces.
kernel GROUP_OF(GROUP_SIZE) void copy_rows(long channels, long pieces, ROWS(target), ROWS(source),
                                           BUFFER(scale)) {
  const long row = get_group_id(0) / pieces;
  global char* to = ROW_OF(target, row);
  const global char* from = ROW_OF(source, row);
  const float scale = scale_buffer ? *AS_POINTER(float, scale) : 1;
  const long first = get_group_id(0) % pieces * GROUP_SIZE * COPIED_EACH;
  const long end = to ? min(first + GROUP_SIZE * COPIED_EACH, channels) : 0;
  for (long channel = first + get_local_id(0); channel < end; channel += GROUP_SIZE) {
    const float value = from ? load(from, channel * source.channel_stride, source.dtype) : 0;
    store(scale * value, to, channel * target.channel_stride, target.dtype);
  }
}
