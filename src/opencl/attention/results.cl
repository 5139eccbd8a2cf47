// Where a sweep's rows go: to the result, or, if their columns were split, to partial results in f32. A
// partial row has the result's channels, then the maximum of its scores and the sum of its weights. Their lse
// alone would lose the sum beside a huge maximum.
#include "attention/walk.cl"

typedef struct {
  Heads view;
  Heads lse;  // May be absent, as may the next.
  Heads remainder;
  global float* partials;
} Results;

#define RESULTS HEADS(result), HEADS(lse), HEADS(remainder), BUFFER(partials)
#define AS_RESULTS \
  { AS_HEADS(result), AS_HEADS(lse), AS_HEADS(remainder), AS_POINTER(float, partials) }

INLINE global float* partial_row(const Results* results, const Sweep* sweep, long row) {
  return results->partials + row * (sweep->width + 2);
}

// `row` is as row_at gives it for `rank`.
INLINE void write_result(float value, const Results* results, const Sweep* sweep, long origin, int2 row,
                         long rank, int channel) {
  const Heads view = results->view;
  const long offset = heads_offset(view, origin, row.x, sweep->result_is_by_rank ? rank : row.y) +
                      channel * view.channel_stride;
  if (sweep->accumulates) value += load(view.data, offset, view.dtype);
  store(value, view.data, offset, view.dtype);
  const Heads rest = results->remainder;
  if (!rest.data) return;
  store(value - load(view.data, offset, view.dtype), rest.data,
        heads_offset(rest, origin, row.x, row.y) + channel * rest.channel_stride, rest.dtype);
}

INLINE void write_lse(float value, const Results* results, long origin, int2 row) {
  if (results->lse.data)
    ELEMENT(float, results->lse.data, heads_offset(results->lse, origin, row.x, row.y)) = value;
}
