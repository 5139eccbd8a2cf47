// The direct kernel of gpu/matmul/plans.h, and the elementwise ones around a product.
#include "matmul/product.cl"

typedef struct {
  long lane_bits;
  LoopSize column_quads, row_quads, batches, k_steps;
  long steps, groups;
  QuadAccess access;
} DirectWork;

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

// Those from `count` on are zero.
INLINE Bits4 load_quad(const global Bits* first, QuadReading reading, int count) {
  if (count <= 0) return 0;
  if (reading.by_vectors) return *(const global Bits4*)first;
  const long stride = reading.element_stride;
  return (Bits4)(first[0], count > 1 ? first[stride] : (Bits)0, count > 2 ? first[2 * stride] : (Bits)0,
                 count > 3 ? first[3 * stride] : (Bits)0);
}

// A step of four rows of x, or columns of y.
INLINE void load_square(Bits4* quads, const global Bits* origin, QuadReading reading, int lines, int terms) {
  const int count = reading.along_depth ? lines : terms;
  const int elements = reading.along_depth ? terms : lines;
  UNROLL for (int quad = 0; quad < 4; ++quad) {
    quads[quad] = load_quad(origin + quad * reading.quad_stride, reading, quad < count ? elements : 0);
  }
}

INLINE void widen_square(Sum4* to, const Bits4* quads, int dtype, bool transposes) {
  UNROLL for (int quad = 0; quad < 4; ++quad) to[quad] = widened(quads[quad], dtype);
  if (!transposes) return;
  const Sum4 a = to[0], b = to[1], c = to[2], d = to[3];
  to[0] = (Sum4)(a.x, b.x, c.x, d.x);
  to[1] = (Sum4)(a.y, b.y, c.y, d.y);
  to[2] = (Sum4)(a.z, b.z, c.z, d.z);
  to[3] = (Sum4)(a.w, b.w, c.w, d.w);
}

// `terms` are y's four columns, term by term.
INLINE Sum4 with_row_added(Sum4 sums, Sum4 row, const Sum4* terms) {
  sums = MULTIPLY_ADD((Sum4)(row.x), terms[0], sums);
  sums = MULTIPLY_ADD((Sum4)(row.y), terms[1], sums);
  sums = MULTIPLY_ADD((Sum4)(row.z), terms[2], sums);
  return MULTIPLY_ADD((Sum4)(row.w), terms[3], sums);
}

// `most_rows` is 1 or 4, and a constant.
INLINE void multiply_directly(int most_rows, const global Bits* x, const global Bits* y, global void* out,
                              Vector scales, const Product* product, const DirectWork* work,
                              local Sum4* scratch) {
  const Loops* loops = &product->loops;
  const QuadAccess* access = &work->access;
  const int item = get_local_id(0);
  const int lanes = 1 << work->lane_bits;
  const int lane = item & (lanes - 1);
  long index = global_item() >> work->lane_bits;
  const bool writes = index < work->groups && lane == 0;
  index = min(index, work->groups - 1);

  const long first_column = take_place(&index, work->column_quads) * 4;
  const long first_row = most_rows == 1 ? 0 : take_place(&index, work->row_quads) * 4;
  Offsets origin = moved_in(no_offsets(), loops, &loops->batches, take_place(&index, work->batches));
  origin =
      moved(moved(origin, loops->rows.inner.stride, first_row), loops->columns.inner.stride, first_column);
  const long part = index;
  origin.out += part * product->part_stride;
  const int rows = min(loops->rows.count - first_row, (long)most_rows);
  const int columns = min(loops->columns.count - first_column, 4L);

  Sum4 sums[4] = {(Sum4)(0), (Sum4)(0), (Sum4)(0), (Sum4)(0)};
  const Loop k = loops->depth.inner;
  const long end = min((part + 1) * product->steps_per_part, work->steps);
  for (long step = part * product->steps_per_part + lane; step < end;) {
    long outer = step;
    const long first = take_place(&outer, work->k_steps) * 4;
    Offsets at = moved_in(origin, loops, &loops->depth, outer * k.size.value + first);
    int terms = min(min(k.size.value - first, (end - step) * 4), (long)RUN_TERMS * lanes);
    Sum4 run[4] = {(Sum4)(0), (Sum4)(0), (Sum4)(0), (Sum4)(0)};
    step += ((terms + 3) / 4 + lanes - 1) & -lanes;
    NO_UNROLL for (; terms > 0; terms -= lanes * 4, at = moved(at, k.stride, lanes * 4)) {
      Bits4 x_quads[4], y_quads[4];
      load_square(x_quads, x + at.x, access->x, rows, terms);
      load_square(y_quads, y + at.y, access->y, columns, terms);
      Sum4 left[4], right[4];
      widen_square(left, x_quads, product->x_dtype, most_rows > 1 && !access->x.along_depth);
      widen_square(right, y_quads, product->y_dtype, access->y.along_depth);
#if OPERAND_SIZE > 1
      if (product->scales_terms) {
        const float4 factors = four_scales(scales, at.scale, k.stride.scale, terms);
        UNROLL for (int row = 0; row < most_rows; ++row) left[row] *= factors;
      }
#endif
      UNROLL for (int row = 0; row < most_rows; ++row) {
        run[row] = with_row_added(run[row], left[row], right);
      }
    }
    UNROLL for (int row = 0; row < most_rows; ++row) sums[row] += run[row];
  }

  if (lanes > 1) {
    UNROLL for (int row = 0; row < most_rows; ++row) scratch[row * SMALL_GROUP + item] = sums[row];
  }
  sync_group();
  NO_UNROLL for (int row = 0; row < (writes ? rows : 0); ++row) {
    Sum4 total = sums[0];
    for (int other = 1; other < lanes; ++other) total += scratch[row * SMALL_GROUP + item + other];
    store_quad(product, out, scales, moved(origin, loops->rows.inner.stride, row), total, columns,
               access->stores_vectors);
    UNROLL for (int next = 1; next < most_rows; ++next) sums[next - 1] = sums[next];
  }
}

#define DEFINE_DIRECT(name, most_rows)                                                            \
  kernel GROUP_OF(SMALL_GROUP) void name(READ_ONLY(x), READ_ONLY(y), BUFFER(out), VECTOR(scales), \
                                         Product product, DirectWork work) {                      \
    local Sum4 scratch[most_rows * SMALL_GROUP];                                                  \
    multiply_directly(most_rows, AS_POINTER(const Bits, x), AS_POINTER(const Bits, y),            \
                      AS_POINTER(void, out), AS_VECTOR(scales), &product, &work, scratch);        \
  }

DEFINE_DIRECT(direct_row, 1)
DEFINE_DIRECT(direct_squares, 4)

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
