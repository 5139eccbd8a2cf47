// The tiled kernel of gpu/matmul/plans.h, for tiles of SIDE, which is 64 or 128. A work-item has 8 x 8 sums,
// as four squares that lie SIDE / 2 apart. It fetches the next step into registers while it multiplies this
// one. HAS_FEW_ROWS promises that the rows fit the tile's upper half. Memory then sets the pace.
#include "matmul/tiled_operand.cl"

#define GROUP_SIZE (SIDE * SIDE / 64)
#define ROW_HALVES (HAS_FEW_ROWS ? 1 : 2)
#define BAND_TILES 16
// The next step is put in local memory before the end of this one, so that the barrier waits for no store.
#define EARLY_TERMS (DEPTH * 3 / 4)

typedef struct {
  long row_tiles, column_tiles;
  LoopSize tiles, batches;
  long steps;
} TiledWork;

typedef struct {
  Sum4 left, right;
} RowSums;

INLINE void add_terms(RowSums* sums, Sum x, Sum4 left, Sum4 right) {
  sums->left = MULTIPLY_ADD((Sum4)(x), left, sums->left);
  sums->right = MULTIPLY_ADD((Sum4)(x), right, sums->right);
}

// The terms of a step from `first` to before `last`. `x` and `y` point to the work-item's first lines.
INLINE void add_step(RowSums* sums, const local Sum4* x, const local Sum4* y, int first, int last) {
  UNROLL for (int term = first; term < last; ++term) {
    const Sum4 left = y[term * PITCH / 4];
    const Sum4 right = y[(term * PITCH + HALF) / 4];
    UNROLL for (int square = 0; square < ROW_HALVES; ++square) {
      const Sum4 column = x[(term * PITCH + square * HALF) / 4];
      add_terms(sums + 4 * square, column.x, left, right);
      add_terms(sums + 4 * square + 1, column.y, left, right);
      add_terms(sums + 4 * square + 2, column.z, left, right);
      add_terms(sums + 4 * square + 3, column.w, left, right);
    }
  }
}

INLINE RowSums both(RowSums a, RowSums b) { return (RowSums){a.left + b.left, a.right + b.right}; }

// The scales by k of a work-item's quads.
INLINE float4 term_scales(const Loops* loops, Vector scales, const Loader* loader, long term) {
  const long stride = loops->depth.inner.stride.scale;
  const int count = term < loops->depth.count ? 4 : 0;
  return four_scales(scales, take_place(&term, loops->depth.inner.size) * stride,
                     loader->holds_terms ? stride : 0, count);
}

typedef struct {
  long out, scale;
} ResultPlace;

// NVIDIA's compiler heeds the host's limit on registers only where the group's size is left open.
#if HAS_PTX
#define TILED_GROUP
#else
#define TILED_GROUP GROUP_OF(GROUP_SIZE)
#endif

kernel TILED_GROUP void tiled(READ_ONLY(x), READ_ONLY(y), BUFFER(out), VECTOR(scales), Product product,
                              TiledWork work, QuadAccess access) {
  local Sum4 steps_of[2][2][DEPTH * PITCH / 4];  // By parity of the step, and by operand.
  local long starts[2][SIDE];                    // By operand.
  local ResultPlace places[2][SIDE];             // Of the rows, and of the columns.
  const Loops* loops = &product.loops;
  const Vector scales = AS_VECTOR(scales);
  const int item = get_local_id(0);

  long index = get_group_id(0);
  const uint tile = take_place(&index, work.tiles);
  const long batch = take_place(&index, work.batches);
  const long part = index;
  const uint band_size = min((long)BAND_TILES, work.row_tiles) * work.column_tiles;
  const uint band = tile / band_size * BAND_TILES;
  const uint band_height = min(work.row_tiles - band, (long)BAND_TILES);
  const long first_row = (long)(band + tile % band_size % band_height) * SIDE;
  const long first_column = (long)(tile % band_size / band_height) * SIDE;
  const int rows = min(loops->rows.count - first_row, (long)SIDE);
  const int columns = min(loops->columns.count - first_column, (long)SIDE);
  // Lines past the end repeat the first, and their sums are dropped.
  if (item < SIDE) {
    const Offsets origin = moved_in(no_offsets(), loops, &loops->batches, batch);
    const Offsets row = moved_in(origin, loops, &loops->rows, first_row + (item < rows ? item : 0));
    const Offsets column =
        moved_in(no_offsets(), loops, &loops->columns, first_column + (item < columns ? item : 0));
    starts[0][item] = row.x;
    starts[1][item] = origin.y + column.y;
    places[0][item] = (ResultPlace){row.out + part * product.part_stride, row.scale};
    places[1][item] = (ResultPlace){column.out, column.scale};
  }
  sync_group();

  Loader x = make_loader(AS_POINTER(const Bits, x), starts[0], access.x);
  Loader y = make_loader(AS_POINTER(const Bits, y), starts[1], access.y);
  // Neighbours in a group of 32 are 4 x 8 work-items, so that they read few different vectors.
  const int own_row = (item / (SIDE / 2) * 4 + item / 8 % 4) * 4;
  const int own_column = (item / 32 % (SIDE / 64) * 8 + item % 8) * 4;
  RowSums sums[8];
  UNROLL for (int row = 0; row < 8; ++row) sums[row].left = sums[row].right = 0;
  const long first_step = part * product.steps_per_part;
  const int steps = min(work.steps - first_step, product.steps_per_part);
  const Loop k = loops->depth.inner;
  // The sums of earlier runs. An index that the compiler cannot know to be 0 keeps them out of the registers.
  RowSums room[9];
  RowSums* earlier = room + (work.steps < 0);
  const int run_steps = OPERAND_SIZE == 1 ? steps : RUN_TERMS / DEPTH;
  int steps_along_k = 0;  // That follow the last one fetched.
  for (int step = 0, run_end = run_steps;; run_end += run_steps) {
    for (; step <= min(run_end, steps); ++step) {
      if (steps_along_k-- > 0) {
        advance(&x, k.stride.x * DEPTH);
        advance(&y, k.stride.y * DEPTH);
      } else {
        long term = (first_step + step) * DEPTH;
        const int terms = step < steps ? min(loops->depth.count - term, (long)DEPTH) : 0;
        seek(&x, moved_in(no_offsets(), loops, &loops->depth, term + x.term).x, terms);
        seek(&y, moved_in(no_offsets(), loops, &loops->depth, term + y.term).y, terms);
        steps_along_k = min((k.size.value - take_place(&term, k.size)) / DEPTH, (long)steps - step) - 1;
      }
      const Quads of_x = fetch(&x);
      const Quads of_y = fetch(&y);
      const local Sum4* own_x = steps_of[~step & 1][0] + own_row / 4;
      const local Sum4* own_y = steps_of[~step & 1][1] + own_column / 4;
      const bool adds = step > 0 && (!HAS_FEW_ROWS || own_row < rows);
      if (adds) add_step(sums, own_x, own_y, 0, EARLY_TERMS);
      Sum4 first = widened(of_y.first, product.y_dtype);
      Sum4 second = widened(of_y.second, product.y_dtype);
#if OPERAND_SIZE > 1
      if (product.scales_terms) {
        const float4 factors = term_scales(loops, scales, &y, (first_step + step) * DEPTH + y.term);
        first *= factors;
        second *= factors;
      }
#endif
      put(steps_of[step & 1][0], &x, widened(of_x.first, product.x_dtype),
          widened(of_x.second, product.x_dtype), ROW_HALVES);
      put(steps_of[step & 1][1], &y, first, second, 2);
      if (adds) add_step(sums, own_x, own_y, EARLY_TERMS, DEPTH);
      sync_group();
    }
    if (steps <= run_steps) break;
    UNROLL for (int row = 0; row < 4 * ROW_HALVES; ++row) {
      if (step > run_steps + 1) sums[row] = both(earlier[row], sums[row]);
    }
    if (step > steps) break;
    UNROLL for (int row = 0; row < 4 * ROW_HALVES; ++row) {
      earlier[row] = sums[row];
      sums[row].left = sums[row].right = 0;
    }
  }

  if (access.stores_vectors && product.out_dtype == DTYPE_F32 && !product.scales_sums) {
    UNROLL for (int index = 0; index < 16; ++index) {
      const int row = own_row + index / 8 * HALF + index / 2 % 4;
      const int column = own_column + index % 2 * HALF;
      if (row >= rows || column >= columns) continue;
      *(global float4*)(AS_POINTER(float, out) + places[0][row].out + places[1][column].out) =
          convert_float4(index % 2 ? sums[index / 2].right : sums[index / 2].left) * product.scale;
    }
    return;
  }
  // The sums move up through the registers, so that the code for all types is there only once.
  NO_UNROLL for (int row_index = 0; row_index < 8; ++row_index) {
    const int row = own_row + row_index / 4 * HALF + row_index % 4;
    RowSums line = sums[0];
    // Without vectors, neighbouring columns may belong to different matrices.
    const int width = access.stores_vectors ? 4 : 1;
    NO_UNROLL for (int index = 0; index < (row < rows ? 8 : 0); index += width) {
      const int column = own_column + index / 4 * HALF + index % 4;
      const Offsets at = {0, 0, places[0][row].out + places[1][column].out,
                          places[0][row].scale + places[1][column].scale};
      if (column < columns)
        store_quad(&product, AS_POINTER(void, out), scales, at, line.left, width, access.stores_vectors);
      line.left = access.stores_vectors ? line.right : (Sum4)(line.left.yzw, line.right.x);
      line.right = line.right.yzwx;
    }
    UNROLL for (int other = 0; other < 7; ++other) sums[other] = sums[other + 1];
  }
}
