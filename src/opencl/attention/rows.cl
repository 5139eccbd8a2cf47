// The small kernels around the sweeps, which work row by row. In some, ROW_LANES work-items share a row.
#include "attention/results.cl"

// The scales of q's channels as floats, and zeros after them.
kernel void widen_scales(VECTOR(scales), int channels, BUFFER(widened)) {
  const int channel = global_item();
  AS_POINTER(float, widened)[channel] = channel < channels ? vector_real(AS_VECTOR(scales), channel) : 0;
}

INLINE long row_offset(Heads view, long row, long heads, long tokens) {
  const long matrix = row / tokens;
  return heads_offset(view, matrix / heads, matrix % heads, row % tokens);
}

// Each query's terms, as refine.cl lists them, from the forward's results.
kernel GROUP_OF(GROUP_SIZE) void find_query_terms(HEADS(dout), HEADS(out), HEADS(remainder), HEADS(lse),
                                                  HEADS(dlse), long rows, long heads, long tokens,
                                                  int channels, BUFFER(terms)) {
  local float scratch[GROUP_SIZE];
  const long row = min(global_item() / ROW_LANES, rows - 1);
  const Heads dout = AS_HEADS(dout);
  const Heads out = AS_HEADS(out);
  const long dout_row = row_offset(dout, row, heads, tokens);
  const long out_row = row_offset(out, row, heads, tokens);
  const Heads rest = AS_HEADS(remainder);
  const long rest_row = rest.data ? row_offset(rest, row, heads, tokens) : 0;
  float sum = 0;
  for (int channel = get_local_id(0) % ROW_LANES; channel < channels; channel += ROW_LANES) {
    float exact = load(out.data, out_row + channel * out.channel_stride, out.dtype);
    if (rest.data) exact += load(rest.data, rest_row + channel * rest.channel_stride, rest.dtype);
    sum += load(dout.data, dout_row + channel * dout.channel_stride, dout.dtype) * exact;
  }
  sum = group_sum(sum, ROW_LANES, scratch);
  if (global_item() != row * ROW_LANES) return;
  const Heads lse = AS_HEADS(lse);
  const Heads dlse = AS_HEADS(dlse);
  const float own_dlse = dlse.data ? ELEMENT(float, dlse.data, row_offset(dlse, row, heads, tokens)) : 0;
  global float4* terms = AS_POINTER(float4, terms);
  terms[row] =
      (float4)(ELEMENT(float, lse.data, row_offset(lse, row, heads, tokens)), sum - own_dlse, 0, own_dlse);
}

// A work-group has a head, and adds up its rows as QueryTerms::sink_gradient does.
kernel GROUP_OF(GROUP_SIZE) void sum_sink_gradient(VECTOR(sinks), READ_ONLY(terms), long items, long tokens,
                                                   HEADS(dsinks)) {
  local float scratch[GROUP_SIZE];
  const long head = get_group_id(0);
  const float sink = vector_real(AS_VECTOR(sinks), head);
  float sum = 0;
  UNROLL_BY_8 for (long row = get_local_id(0); row < items * tokens; row += GROUP_SIZE) {
    const long item = row / tokens;
    const float4 terms =
        AS_POINTER(const float4, terms)[row + (item * (get_num_groups(0) - 1) + head) * tokens];
    if (terms.x != -INFINITY && sink != -INFINITY) sum -= terms.y * exp(sink - terms.x - terms.z);
  }
  sum = group_sum(sum, GROUP_SIZE, scratch);
  const Heads dsinks = AS_HEADS(dsinks);
  if (get_local_id(0) == 0) store(sum, dsinks.data, head * dsinks.head_stride, dsinks.dtype);
}

// Packed sequences share the workers of a key head. A sequence's first follows from its starts and leaves
// room for those before it, so a work-item finds a worker's sequence, first task and step by bisection.
kernel void list_workers(WALK, BUFFER(list)) {
  const Walk walk = AS_WALK;
  if (global_item() >= sweep.workers) return;
  const int number = global_item();
  int low = 0;  // In the order of the tokens, which starts with a margin.
  int begin = 0;
  int end = sweep.workers;
  for (int high = sweep.packed_count + 2; high - low > 1;) {
    const int middle = (low + high) / 2;
    const long row = stretch_of(&walk, middle - 1, sweep.rows_are_keys).origin * rows_per_token(&sweep);
    const int column = walk.kv_starts.data ? stretch_of(&walk, middle - 1, !sweep.rows_are_keys).origin : 0;
    const int first = middle * sweep.own_workers + row / sweep.worker_rows + column / sweep.split_columns;
    if (first > number) {
      high = middle;
      end = first;
    } else {
      low = middle;
      begin = first;
    }
  }
  const int item = low == 0 ? sweep.packed_count + 1 : low - 1;
  AS_POINTER(int4, list)[number] = (int4)(item, number - begin, end - begin, 0);
}

INLINE float shift_for(float maximum) { return maximum == -INFINITY ? 0 : maximum; }

// Four channels of a row, which lie a quarter of its width apart.
typedef struct {
  float4 sums;
  float maximum, total;
} Joined;

// Joins a row's partial results: by their lse in the forward, and else by adding. Eight are loaded together.
INLINE Joined joined(const global float* parts, long step, int splits, int4 channels, int width,
                     bool by_lse) {
  Joined row = {(float4)(0), -INFINITY, 0};
  NO_UNROLL for (int first = 0; first < splits; first += 8) {
    float4 values[8];
    float2 totals[8];
    float maximum = row.maximum;
    UNROLL_ON_GPUS for (int index = 0; index < 8; ++index) {
      const global float* part = parts + min(first + index, splits - 1) * step;
      values[index] = (float4)(part[channels.x], part[channels.y], part[channels.z], part[channels.w]);
      const float2 own = vload2(0, part + width);
      totals[index] = by_lse ? own : (float2)(0, 1);
      maximum = fmax(maximum, totals[index].x);
    }
    const float factor = exp(row.maximum - shift_for(maximum));
    const Joined earlier = {row.sums * factor, maximum, row.total * factor};
    row = earlier;
    UNROLL_ON_GPUS for (int index = 0; index < 8; ++index) {
      const bool exists = first + index < splits;
      const float weight = exp(totals[index].x - shift_for(maximum)) * totals[index].y;
      row.sums += exists ? weight * values[index] : 0;
      row.total += exists ? weight : 0;
    }
  }
  return row;
}

// `lanes` work-items share every `rows`-th row of a sequence and key head, four channels to each.
kernel void join_splits(WALK, RESULTS, long matrices, long rows, int lanes, int by_lse) {
  const Walk walk = AS_WALK;
  const Results results = AS_RESULTS;
  const long line = global_item() / lanes;
  if (line >= matrices * rows) return;
  const Matrix matrix = matrix_at(&walk, line / rows);
  if (matrix.splits == 1) return;
  const int lane = global_item() - line * lanes;
  const int4 channels = min(lane + lanes * (int4)(0, 1, 2, 3), sweep.width);
  for (long rank = line % rows; rank < matrix.row_count; rank += rows) {
    const Joined own =
        joined(partial_row(&results, &sweep, matrix.first_partial + rank),
               matrix.row_count * (sweep.width + 2), matrix.splits, channels, sweep.width, by_lse);
    const int2 row = row_at(&sweep, &matrix, rank);
    if (by_lse && lane == 0)
      write_lse(own.maximum + log(own.total / matrix.damping), &results, matrix.origin, row);
    float4 values = by_lse && own.total != 0 ? own.sums / own.total : own.sums;
    NO_UNROLL for (int channel = lane; channel < sweep.width; channel += lanes, values = values.yzwx) {
      write_result(values.x, &results, &sweep, matrix.origin, row, rank, channel);
    }
  }
}

// merge_attention for up to four parts. `out` may be the first part's own, but not `lse`.
kernel void merge_parts(HEADS(out0), HEADS(lse0), HEADS(out1), HEADS(lse1), HEADS(out2), HEADS(lse2),
                        HEADS(out3), HEADS(lse3), HEADS(out), HEADS(lse), long rows, long heads, long tokens,
                        long channels) {
  const long row = global_item() / ROW_LANES;
  if (row >= rows) return;
  const Heads outs[4] = {AS_HEADS(out0), AS_HEADS(out1), AS_HEADS(out2), AS_HEADS(out3)};
  const Heads lses[4] = {AS_HEADS(lse0), AS_HEADS(lse1), AS_HEADS(lse2), AS_HEADS(lse3)};
  float own[4];
  float maximum = -INFINITY;
  UNROLL for (int part = 0; part < 4; ++part) {
    own[part] = lses[part].data ? ELEMENT(float, lses[part].data, row_offset(lses[part], row, heads, tokens))
                                : -INFINITY;
    maximum = fmax(maximum, own[part]);
  }
  float weights[4];
  long offsets[4];
  float total = 0;
  UNROLL for (int part = 0; part < 4; ++part) {
    total += weights[part] = exp(own[part] - shift_for(maximum));
    offsets[part] = row_offset(outs[part], row, heads, tokens);
  }
  const Heads out = AS_HEADS(out);
  const long out_row = row_offset(out, row, heads, tokens);
  const float normaliser = total == 0 ? 0 : 1 / total;
  for (long channel = global_item() % ROW_LANES; channel < channels; channel += ROW_LANES) {
    float sum = 0;
    UNROLL for (int part = 0; part < 4; ++part) {
      if (own[part] != -INFINITY)
        sum += weights[part] * normaliser *
               load(outs[part].data, offsets[part] + channel * outs[part].channel_stride, outs[part].dtype);
    }
    store(sum, out.data, out_row + channel * out.channel_stride, out.dtype);
  }
  const Heads lse = AS_HEADS(lse);
  if (global_item() % ROW_LANES == 0)
    ELEMENT(float, lse.data, row_offset(lse, row, heads, tokens)) = maximum + log(total);
}
