// Philox-4x32-10 and the dropout rule, with the same bits as core/philox.h.

INLINE uint4 philox(uint4 block, ulong key) {
  uint key_low = (uint)key;
  uint key_high = (uint)(key >> 32);
  UNROLL for (int round = 0; round < 10; ++round) {
    const ulong first = (ulong)block.x * 0xD2511F53U;
    const ulong second = (ulong)block.z * 0xCD9E8D57U;
    block = (uint4)((uint)(second >> 32) ^ block.y ^ key_low, (uint)second,
                    (uint)(first >> 32) ^ block.w ^ key_high, (uint)first);
    key_low += 0x9E3779B9U;
    key_high += 0xBB67AE85U;
  }
  return block;
}

typedef struct {
  ulong seed, offset;
  uint threshold;    // An element is kept when its word is greater, or when the rule is not active.
  float kept_scale;  // 1 / (1 - p), and 0 at p = 1.
  bool active;       // p is not 0.
  bool valid;        // p is in [0, 1]. If not, the result must be NaN.
} DropoutRule;

#define DROPOUT(name) SCALAR(float, name##_p), SCALAR(ulong, name##_seed), SCALAR(ulong, name##_counter)
#define AS_DROPOUT(name) \
  make_dropout(AS_SCALAR(float, name##_p), AS_SCALAR(ulong, name##_seed), AS_SCALAR(ulong, name##_counter))

INLINE DropoutRule make_dropout(float p, ulong seed, ulong offset) {
  const bool valid = p >= 0 && p <= 1;
  // For every float p in (0, 1] this is floor(p * (2^32 - 1)), which needs no double.
  const uint threshold = valid && p > 0 ? (uint)((ulong)ceil(p * 0x1p32f) - 1) : 0;
  const DropoutRule rule = {seed, offset, threshold, p < 1 ? 1 / (1 - p) : 0.0f, p != 0, valid};
  return rule;
}

// The words of the four elements from `index` on, which is a multiple of 4.
INLINE uint4 dropout_words(DropoutRule rule, ulong index) {
  return philox((uint4)((uint)rule.offset, (uint)(rule.offset >> 32), (uint)index, (uint)(index >> 32)),
                rule.seed);
}

// `words` are those of the four elements around `index`.
INLINE bool word_keeps(DropoutRule rule, uint4 words, ulong index) {
  const uint2 pair = index & 2 ? words.hi : words.lo;
  return !rule.active || (index & 1 ? pair.y : pair.x) > rule.threshold;
}
