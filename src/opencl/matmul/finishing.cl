// The elementwise kernels around a product.
#include "matmul/product.cl"

typedef struct {
  long parts, lanes, results;
  LoopSize rows, columns;
  long is_first, is_last;
} PartsWork;

// As in select.cc.
typedef struct {
  uint terms;
  int x_zero_point, y_zero_point, out_zero_point;
  int has_bias, has_y_zero_points, by_rows;
  float unit;
} Shifts;

#if OPERAND_SIZE == 1
typedef long Total;

INLINE Total as_total(Sum sum) { return sum; }
INLINE Total added(Total a, Total b) { return a + b; }
INLINE long value_of(Total total) { return total; }
#else
// Not every device has f64. So x is the rounded sum, and y what the roundings have left out.
typedef float2 Total;

INLINE Total as_total(Sum sum) { return (Total)(sum, 0); }

INLINE Total added(Total a, Total b) {
  const float sum = a.x + b.x;
  const float from_b = sum - a.x;
  return (Total)(sum, (a.x - (sum - from_b)) + (b.x - from_b) + a.y + b.y);
}

INLINE float value_of(Total total) { return isfinite(total.x) ? total.x + total.y : total.x; }
#endif

// As finish_result in cpu/matmul/parts.cc, with several lanes for a result of many parts.
kernel GROUP_OF(SMALL_GROUP) void add_parts(READ_ONLY(parts), READ_ONLY(x_sums), READ_ONLY(y_sums),
                                            BUFFER(totals), BUFFER(out), VECTOR(scales), VECTOR(bias),
                                            VECTOR(y_zero_points), READ_ONLY(keeps_out), Product product,
                                            PartsWork work, Shifts shifts) {
  local Total scratch[SMALL_GROUP];
  const Loops* loops = &product.loops;
  const int item = get_local_id(0);
  const int lanes = work.lanes;
  const int lane = item & (lanes - 1);
  const long index = (int)get_global_id(0) / lanes;
  const bool exists = index < work.results;
  long batch = index;
  const long column = take_place(&batch, work.columns);
  const long row = take_place(&batch, work.rows);
  Total total = as_total(0);
  for (int part = lane; part < (exists ? work.parts : 0); part += lanes) {
    Sum sum = AS_POINTER(const Sum, parts)[part * work.results + index];
#if OPERAND_SIZE == 1
    const long matrix = part * loops->batches.count + batch;
    uint excess = 0;
    if (y_sums_buffer)
      excess = shifts.x_zero_point * AS_POINTER(const uint, y_sums)[matrix * work.columns.value + column];
    if (x_sums_buffer) {
      const uint y_zero = shifts.y_zero_point +
                          (shifts.has_y_zero_points ? vector_integer(AS_VECTOR(y_zero_points), column) : 0);
      excess += y_zero * (AS_POINTER(const uint, x_sums)[matrix * work.rows.value + row] -
                          shifts.terms * shifts.x_zero_point);
    }
    sum = as_int(as_uint(sum) - excess);
#endif
    total = added(total, as_total(sum));
  }
  scratch[item] = total;
  sync_group();
  if (!exists || lane != 0) return;
  for (int other = 1; other < lanes; ++other) total = added(total, scratch[item + other]);
  if (!work.is_first) total = added(total, AS_POINTER(Total, totals)[index]);
  if (!work.is_last) {
    AS_POINTER(Total, totals)[index] = total;
    return;
  }
  Offsets at = moved_in(no_offsets(), loops, &loops->columns, column);
  at = moved_in(moved_in(at, loops, &loops->rows, row), loops, &loops->batches, batch);
  if (OPERAND_SIZE == 1 && product.out_dtype == DTYPE_I32) {
    AS_POINTER(int, out)[at.out] = value_of(total) + shifts.out_zero_point;
    return;
  }
  float value = (float)value_of(total) * shifts.unit * scale_of_sum(&product, AS_VECTOR(scales), at);
  if (shifts.has_bias) value += vector_real(AS_VECTOR(bias), shifts.by_rows ? row : column);
  if (keeps_out_buffer && *AS_POINTER(const float, keeps_out) != 0) value += AS_POINTER(float, out)[at.out];
  if (shifts.out_zero_point != 0) value = (isnan(value) ? 0 : rint(value)) + shifts.out_zero_point;
  store(value, AS_POINTER(void, out), at.out, product.out_dtype);
}

#if OPERAND_SIZE == 1
// The lines of a MatmulFlipProblem are rows.
kernel GROUP_OF(SMALL_GROUP) void flip(READ_ONLY(x), BUFFER(out), Loops loops) {
  if (global_item() >= loops.rows.count) return;
  const Offsets at = moved_in(no_offsets(), &loops, &loops.rows, global_item());
  AS_POINTER(uchar, out)[at.out] = AS_POINTER(const uchar, x)[at.x] ^ 0x80;
}
#endif
