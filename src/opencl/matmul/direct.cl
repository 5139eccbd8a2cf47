// The direct kernel of gpu/matmul/plans.h.
#include "matmul/product.cl"

typedef struct {
  long lane_bits;
  LoopSize column_quads, row_quads, batches, k_steps;
  long steps, groups;
  QuadAccess access;
} DirectWork;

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
