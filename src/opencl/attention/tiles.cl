// A work-group's tile of scores, and the two products around it. Operands of any type and strides pass
// through local memory as floats, CHUNK terms of the sums at a time, and the next chunk is fetched into
// registers while this one is multiplied. Those loads stand before the barrier, since after it NVIDIA's
// compiler puts them off until the products are done.
//
// The host defines TILE_ROWS, TILE_COLUMNS, and ITEM_COLUMNS, which is 4 or 8. A work-item sums 8 rows by
// ITEM_COLUMNS columns. QUERY_TYPE is that of q and dout, and KEY_TYPE that of k and v. Unless it is
// ANY_TYPE, it promises that they are aligned and have no scales of channels. Only the forward has
// MAY_HAVE_8_BITS, and MAY_BE_PAGED, for which it needs one line of notes fewer.
#include "attention/walk.cl"

#define CHUNK 16
#define IS_FLAT (TILE_ROWS <= 16)
#define ROW_LANES (TILE_ROWS / 8)
#define GROUP_SIZE (ROW_LANES * TILE_COLUMNS / ITEM_COLUMNS)
// The padding spreads transposing stores over the banks.
#define ROW_PITCH (TILE_ROWS + 4)
#define COLUMN_PITCH (TILE_COLUMNS + 4)
// How many fours of channels a work-item fetches of a chunk of `extent` tokens.
#define QUADS(extent) (((extent)*CHUNK / 4 + GROUP_SIZE - 1) / GROUP_SIZE)

typedef struct __attribute__((aligned(16))) {
  float tile[TILE_COLUMNS * TILE_ROWS];  // Column by column.
  float row_chunk[CHUNK * ROW_PITCH];
  float column_chunk[CHUNK * COLUMN_PITCH];
  // Per row, column or work-item.
  float notes[MAY_BE_PAGED ? 2 : 3][TILE_COLUMNS > GROUP_SIZE ? TILE_COLUMNS : GROUP_SIZE];
  int2 rows[TILE_ROWS];       // As row_at.
  int columns[TILE_COLUMNS];  // As column_token, or MISSING_KEY.
#if MAY_BE_PAGED
  int2 places[TILE_COLUMNS];  // As place_keys, with a token of -1 where there is nothing to read.
#endif
} Shared;

// Its page is outside the pool.
#define MISSING_KEY (-2)

typedef struct {
  float8 column[ITEM_COLUMNS];
} Sums;

INLINE void clear(Sums* sums) {
  UNROLL for (int index = 0; index < ITEM_COLUMNS; ++index) sums->column[index] = 0;
}

// A work-item has four rows in each half of the tile, and likewise columns. Neighbours alternate between
// sharing rows and columns, which lets local memory serve twice as many at once.
INLINE int own_row(int item) { return (item % 2 + item / 4 % (ROW_LANES / 2) * 2) * 4; }
INLINE int own_column(int item, int index) {
  return (item / 2 % 2 + item / 4 / (ROW_LANES / 2) * 2) * 4 + index / 4 * (TILE_COLUMNS / 2) + index % 4;
}

INLINE float8 load_rows(const local float* line, int item) {
  const local float4* first = (const local float4*)(line + own_row(item));
  return (float8)(first[0], first[TILE_ROWS / 8]);
}

INLINE void store_rows(float8 values, local float* line, int item) {
  local float4* first = (local float4*)(line + own_row(item));
  first[0] = values.lo;
  first[TILE_ROWS / 8] = values.hi;
}

// Woven products go to and fro, so that each shares an operand with the one before, and their loop is only
// half unrolled. On NVIDIA that is faster for the forward's tall tile, and slower for the others.
#ifndef WEAVES_PRODUCTS
#define WEAVES_PRODUCTS 0
#endif
#if WEAVES_PRODUCTS
#define UNROLL_TERMS UNROLL_BY_8
#else
#define UNROLL_TERMS UNROLL_ON_GPUS
#endif

// Adds the products of a work-item's rows with its columns, for one term.
INLINE void add_term(Sums* sums, float8 left, const float* right, bool skips_half) {
  if (WEAVES_PRODUCTS) {
    UNROLL for (int row = 0; row < 8; ++row) {
      UNROLL for (int turn = 0; turn < ITEM_COLUMNS; ++turn) {
        const int index = row % 2 ? ITEM_COLUMNS - 1 - turn : turn;
        ((float*)&sums->column[index])[row] += ((float*)&left)[row] * right[index];
      }
    }
    return;
  }
  UNROLL for (int index = 0; index < ITEM_COLUMNS; ++index) {
    if (skips_half) {
      sums->column[index].lo += left.lo * right[index];
    } else {
      sums->column[index] += left * right[index];
    }
  }
}

INLINE void multiply_rows(Sums* sums, const local float* rows, int row_pitch, const local float* columns,
                          bool skips_half, int item) {
  UNROLL_TERMS for (int term = 0; term < CHUNK; ++term) {
    const float8 left = load_rows(rows + term * row_pitch, item);
    float right[ITEM_COLUMNS];
    UNROLL for (int index = 0; index < ITEM_COLUMNS; index += 4) {
      vstore4(*(const local float4*)(columns + term * COLUMN_PITCH + own_column(item, index)), 0,
              right + index);
    }
    add_term(sums, left, right, skips_half);
  }
}

// Adds the products of `rows` with the column chunk. In decoding the tile's second half is usually empty.
STEP void multiply_chunk(Sums* sums, const local Shared* shared, const local float* rows, int row_pitch,
                         int item) {
  Sums own = *sums;
  if (IS_FLAT && shared->rows[TILE_ROWS / 2].y < 0) {
    multiply_rows(&own, rows, row_pitch, shared->column_chunk, true, item);
  } else {
    multiply_rows(&own, rows, row_pitch, shared->column_chunk, false, item);
  }
  *sums = own;
}

typedef struct {
  Heads view;
  OperandForm form;
} Operand;

INLINE Operand make_operand(Heads view, OperandForm form, int known_type) {
  if (known_type != ANY_TYPE) {
    view.dtype = known_type;
    form.is_aligned = true;
    form.is_scaled = false;
  }
  if (IS_GPU) form.is_paged = MAY_BE_PAGED;
  const Operand operand = {view, form};
  return operand;
}

INLINE bool has_8_bits(const Operand* operand) {
  return MAY_HAVE_8_BITS && (operand->view.dtype == DTYPE_I8 || operand->view.dtype == DTYPE_F8E4M3);
}

// Null for a negative token.
INLINE const global char* token_address(const Operand* operand, long origin, int head, int token, int rank) {
  const long offset = heads_offset(operand->view, origin, head, operand->form.is_by_rank ? rank : token);
  return token < 0 ? 0
                   : operand->view.data + offset * (operand->view.dtype == DTYPE_F32 ? 4
                                                    : has_8_bits(operand)            ? 1
                                                                                     : 2);
}

INLINE const global char* column_address(const local Shared* shared, const Operand* operand,
                                         const Columns* columns, int column) {
#if MAY_BE_PAGED
  if (operand->form.is_paged) {
    const int2 place = shared->places[column];
    return token_address(operand, place.x, columns->head, place.y, place.y);
  }
#endif
  return token_address(operand, columns->band.column_origin, columns->head, shared->columns[column],
                       columns->first + column);
}

INLINE uint fetch_element(const Operand* operand, const global char* token, int channel) {
  if (channel >= operand->form.channels) return 0;
  const long index = channel * operand->view.channel_stride;
  if (has_8_bits(operand)) return ELEMENT(uchar, token, index);
  return operand->view.dtype == DTYPE_F32 ? ELEMENT(uint, token, index) : ELEMENT(ushort, token, index);
}

// A chunk is a short piece of each token. Where few rows share it, memory sets the pace.
#define READS_AHEAD IS_FLAT

// The bits of four channels, and zeros where there are none. Converting them here would wait for the load.
STEP uint4 fetch_quad(const Operand* operand, const global char* token, int channel) {
  uint4 bits = 0;
  if (!token || channel >= operand->form.channels) return bits;
  if (!operand->form.is_aligned) {
    bits = (uint4)(fetch_element(operand, token, channel), fetch_element(operand, token, channel + 1),
                   fetch_element(operand, token, channel + 2), fetch_element(operand, token, channel + 3));
  } else if (operand->view.dtype == DTYPE_F32) {
    bits = load_words(&ELEMENT(uint, token, channel), 4, READS_AHEAD);
  } else if (has_8_bits(operand)) {
    bits = load_words(&ELEMENT(uchar, token, channel), 1, READS_AHEAD);
  } else {
    bits = load_words(&ELEMENT(ushort, token, channel), 2, READS_AHEAD);
  }
  return bits;
}

// GPUs are slow to convert bytes. So each, made unsigned, becomes the units of a float of 2^23 or 2^15.
INLINE float4 int8_values(uint bytes) {
  const uint4 pairs = ((uint2)(bytes, bytes >> 16) ^ 0x8080).xxyy & (uint4)(0xFF, 0xFF00, 0xFF, 0xFF00);
  const float4 bases = (float4)(0x1p23F, 0x1p15F, 0x1p23F, 0x1p15F);
  return as_float4(pairs | as_uint4(bases)) - (bases + 128);
}

// Two e4m3 numbers, in bytes 0 and 2, as two f16, 256 times smaller. NaN gains the exponent's top bit.
INLINE uint e4m3_as_halves(uint bytes) {
  const uint magnitudes = bytes & 0x007F007F;
  return (bytes & 0x00800080) << 8 | (magnitudes | ((magnitudes + 0x00010001) & 0x00800080)) << 7;
}

STEP float4 quad_values(const Operand* operand, uint4 bits) {
  if (operand->view.dtype == DTYPE_F32) return as_float4(bits);
  if (has_8_bits(operand)) {
    const uint bytes = operand->form.is_aligned ? bits.x : as_uint(convert_uchar4(bits));
    if (operand->view.dtype == DTYPE_I8) return int8_values(bytes);
    return from_f164(as_ushort4((uint2)(e4m3_as_halves(bytes), e4m3_as_halves(bytes >> 8)))).xzyw * 256;
  }
  const ushort4 halves = operand->form.is_aligned ? as_ushort4(bits.lo) : convert_ushort4(bits);
  return operand->view.dtype == DTYPE_F16 ? from_f164(halves) : from_bf164(halves);
}

// A work-item's quads of a chunk of channels are the same four channels of several tokens.
INLINE int quad_token(int item, int quad) { return item / 4 + quad * (GROUP_SIZE / 4); }

STEP void stash_transposed(local float* chunk, int extent, const Operand* operand, const uint4* quads,
                           const global float* scales, int first_channel, int item) {
  const int channel = item % 4 * 4;
  const int pitch = extent + 4;
  float4 factors = 1;
  if (operand->form.is_scaled) factors = *(const global float4*)(scales + first_channel + channel);
  UNROLL for (int quad = 0; quad < QUADS(extent); ++quad) {
    if (extent * 4 < GROUP_SIZE && quad_token(item, quad) >= extent) break;
    const float4 values = quad_values(operand, quads[quad]) * factors;
    local float* place = chunk + channel * pitch + quad_token(item, quad);
    place[0] = values.x;
    place[pitch] = values.y;
    place[2 * pitch] = values.z;
    place[3 * pitch] = values.w;
  }
}

// The products of the tile's rows of `left` with its columns of `right`. `scales` are those of q's channels.
INLINE Sums multiply_tokens(local Shared* shared, const Operand* left, const Operand* right,
                            const global float* scales, long row_origin, long first_row,
                            const Columns* columns, int item) {
  const global char* row_tokens[QUADS(TILE_ROWS)];
  const global char* column_tokens[QUADS(TILE_COLUMNS)];
  uint4 row_quads[QUADS(TILE_ROWS)];
  uint4 column_quads[QUADS(TILE_COLUMNS)];
  const int own_channel = item % 4 * 4;
  UNROLL for (int quad = 0; quad < QUADS(TILE_ROWS); ++quad) {
    const int row = quad_token(item, quad) % TILE_ROWS;
    row_tokens[quad] =
        token_address(left, row_origin, shared->rows[row].x, shared->rows[row].y, first_row + row);
    row_quads[quad] = fetch_quad(left, row_tokens[quad], own_channel);
  }
  UNROLL for (int quad = 0; quad < QUADS(TILE_COLUMNS); ++quad) {
    column_tokens[quad] = column_address(shared, right, columns, quad_token(item, quad));
    column_quads[quad] = fetch_quad(right, column_tokens[quad], own_channel);
  }
  Sums sums;
  clear(&sums);
  int channel = 0;
  do {
    sync_group();
    stash_transposed(shared->row_chunk, TILE_ROWS, left, row_quads, scales, channel, item);
    stash_transposed(shared->column_chunk, TILE_COLUMNS, right, column_quads, scales, channel, item);
    channel += CHUNK;
    UNROLL for (int quad = 0; quad < QUADS(TILE_ROWS); ++quad) {
      row_quads[quad] = fetch_quad(left, row_tokens[quad], channel + own_channel);
    }
    UNROLL for (int quad = 0; quad < QUADS(TILE_COLUMNS); ++quad) {
      column_quads[quad] = fetch_quad(right, column_tokens[quad], channel + own_channel);
    }
    sync_group();
    multiply_chunk(&sums, shared, shared->row_chunk, ROW_PITCH, item);
  } while (channel < left->form.channels);
  return sums;
}

// A work-item's quads of CHUNK tokens of the operand that the tile weighs, in one slice of its channels.
typedef struct {
  uint4 quad[QUADS(TILE_COLUMNS)];
} ValueChunk;

INLINE int value_token(int item, int quad) { return (item + quad * GROUP_SIZE) / (TILE_COLUMNS / 4); }
INLINE int value_channel(int item) { return item % (TILE_COLUMNS / 4) * 4; }

STEP void fetch_values(ValueChunk* chunk, local Shared* shared, const Operand* values, const Columns* columns,
                       int first_column, int slice, int item) {
  UNROLL for (int quad = 0; quad < QUADS(TILE_COLUMNS); ++quad) {
    const global char* token =
        column_address(shared, values, columns, first_column + value_token(item, quad));
    chunk->quad[quad] = fetch_quad(values, token, slice * TILE_COLUMNS + value_channel(item));
  }
}

// Adds the tile times its columns' values. `chunk` is the first of them, which the caller has fetched early.
INLINE void add_weighted(Sums* sums, local Shared* shared, const Operand* values, ValueChunk* chunk,
                         const Columns* columns, int slice, int item) {
  const int count = min(columns->end - columns->first, TILE_COLUMNS);
  int column = 0;
  do {
    sync_group();
    UNROLL for (int quad = 0; quad < QUADS(TILE_COLUMNS); ++quad) {
      local float* place =
          shared->column_chunk + value_token(item, quad) * COLUMN_PITCH + value_channel(item);
      *(local float4*)place = quad_values(values, chunk->quad[quad]);
    }
    if (column + CHUNK < count) fetch_values(chunk, shared, values, columns, column + CHUNK, slice, item);
    sync_group();
    multiply_chunk(sums, shared, shared->tile + column * TILE_ROWS, TILE_ROWS, item);
    column += CHUNK;
  } while (column < count);
}
