// Philox-4x32, and a dropout's numbers, with the same bits as core/philox.h.

typedef struct {
  ulong seed, offset;
  float p;
} DropoutNumbers;

#define DROPOUT(name) SCALAR(float, name##_p), SCALAR(ulong, name##_seed), SCALAR(ulong, name##_counter)
#define AS_DROPOUT(name) \
  make_dropout(AS_SCALAR(float, name##_p), AS_SCALAR(ulong, name##_seed), AS_SCALAR(ulong, name##_counter))

INLINE DropoutNumbers make_dropout(float p, ulong seed, ulong offset) {
  const DropoutNumbers numbers = {seed, offset, p};
  return numbers;
}

INLINE uint4 dropout_block(DropoutNumbers numbers, ulong index, int rounds) {
  uint4 block = (uint4)((uint)numbers.offset, (uint)(numbers.offset >> 32), (uint)index, (uint)(index >> 32));
  uint key_low = (uint)numbers.seed;
  uint key_high = (uint)(numbers.seed >> 32);
  UNROLL for (int round = 0; round < rounds; ++round) {
    const ulong first = (ulong)block.x * 0xD2511F53U;
    const ulong second = (ulong)block.z * 0xCD9E8D57U;
    block = (uint4)((uint)(second >> 32) ^ block.y ^ key_low, (uint)second,
                    (uint)(first >> 32) ^ block.w ^ key_high, (uint)first);
    key_low += 0x9E3779B9U;
    key_high += 0xBB67AE85U;
  }
  return block;
}
