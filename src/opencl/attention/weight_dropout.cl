// Which weights dropout keeps: the mirror of backend/attention/weight_dropout.h.

#define KEYS_PER_BLOCK 16
#define WHOLE_RATE 65536

typedef struct {
  DropoutNumbers numbers;
  uint rate;
  float kept_scale;
  bool active;
  bool valid;  // If not, the result must be NaN.
} WeightDropout;

INLINE uint rounded_rate(float p) {
  if (p >= 0x1p-5F && p <= 1 - 0x1p-5F) return ((uint)(p * 512) + 1) / 2 * 256;
  const uint nearest = ((uint)(p * (2 * WHOLE_RATE)) + 1) / 2;
  return nearest == 0 && p > 0 ? 1 : nearest == WHOLE_RATE && p < 1 ? WHOLE_RATE - 1 : nearest;
}

INLINE WeightDropout make_weight_dropout(DropoutNumbers numbers) {
  const bool valid = numbers.p >= 0 && numbers.p <= 1;
  const uint rate = valid ? rounded_rate(numbers.p) : 0;
  const float kept_scale = rate < WHOLE_RATE ? (float)WHOLE_RATE / (WHOLE_RATE - rate) : 0;
  const WeightDropout dropout = {numbers, rate, kept_scale, numbers.p != 0, valid};
  return dropout;
}

// Bit n is for the weight at `index` + n.
INLINE uint kept_bits(const WeightDropout* dropout, ulong index) {
  uint kept = ~0U;
  NO_UNROLL for (int is_high = dropout->rate % 256 == 0; is_high < 2; ++is_high) {
    const uint4 block = dropout_block(dropout->numbers, index + 1 - is_high, 7);
    const uint words[] = {block.x, block.y, block.z, block.w};
    const uint byte = dropout->rate >> 8 * is_high;
    UNROLL for (int place = 0; place < 8; ++place) {
      const uint drawn = words[place / 2] >> place % 2 * 16;
      kept = (drawn & kept) | ((drawn | kept) & ((byte >> place & 1) - 1));
    }
  }
  return dropout->rate < WHOLE_RATE ? kept : 0;
}

// Neighbouring keys share their bits, so the last ones are held.
typedef struct {
  ulong first;
  uint kept;
} KeptBits;

#define NO_KEPT_BITS \
  { 1, 0 }

// `matrix` counts the query heads of all items.
INLINE bool keeps_weight(KeptBits* bits, const WeightDropout* dropout, ulong matrix, int query, int key) {
  const ulong index = (((matrix << 22) + query) << 22) + key;
  if (bits->first != index - index % KEYS_PER_BLOCK) {
    bits->first = index - index % KEYS_PER_BLOCK;
    bits->kept = kept_bits(dropout, bits->first);
  }
  return bits->kept >> index % KEYS_PER_BLOCK & 1;
}
