// Reductions among each `width` neighbouring work-items, all of which get the same bits. `width` is a power
// of two that divides the group's size, best a constant. The whole group must make the call. `scratch` has an
// element for each work-item, and is free again afterwards.
//
//   DEFINE_REDUCTION(name, T, combine) defines T name(T value, int width, local T* scratch)
//
// for a T of 4 or 8 bytes and a commutative `combine`. group_sum and group_max are there for float.

#if HAS_PTX

// Defines T name(T value, int mask): the value of the work-item of this warp whose lane differs in the bits
// of `mask`. The whole warp must call it.
#define DEFINE_SHUFFLE(name, T)                                 \
  INLINE T name(T value, int mask) {                            \
    union {                                                     \
      T whole;                                                  \
      uint word[sizeof(T) / 4];                                 \
    } other;                                                    \
    other.whole = value;                                        \
    UNROLL for (int word = 0; word < sizeof(T) / 4; ++word) {   \
      other.word[word] = shuffled_word(other.word[word], mask); \
    }                                                           \
    return other.whole;                                         \
  }

INLINE uint shuffled_word(uint value, int mask) {
  uint other;
  asm volatile("shfl.sync.bfly.b32 %0, %1, %2, 31, -1;" : "=r"(other) : "r"(value), "r"(mask));
  return other;
}

#define DEFINE_REDUCTION(name, T, combine)                          \
  DEFINE_SHUFFLE(name##_shuffled, T)                                \
  INLINE T name##_in_warp(T value, int width) {                     \
    UNROLL for (int mask = 1; mask < 32; mask *= 2) {               \
      if (mask >= width) break;                                     \
      const T other = name##_shuffled(value, mask);                 \
      value = combine(value, other);                                \
    }                                                               \
    return value;                                                   \
  }                                                                 \
  INLINE T name(T value, int width, local T* scratch) {             \
    value = name##_in_warp(value, width);                           \
    if (width <= 32) return value;                                  \
    const uint item = get_local_id(0);                              \
    const uint last_warp = width / 32 - 1;                          \
    if (item % 32 == 0) scratch[item / 32] = value;                 \
    sync_group();                                                   \
    value = scratch[(item / 32 & ~last_warp) + (item & last_warp)]; \
    sync_group();                                                   \
    return name##_in_warp(value, width / 32);                       \
  }

#else

// In two steps, with no barrier inside a loop or a branch: those are slow to compile for CPUs.
#define DEFINE_REDUCTION(name, T, combine)                                                            \
  INLINE T name(T value, int width, local T* scratch) {                                               \
    const int item = get_local_id(0);                                                                 \
    const int first = item & -width;                                                                  \
    const int leaders = min(width, width > 64 ? 16 : 8);                                              \
    scratch[item] = value;                                                                            \
    sync_group();                                                                                     \
    if (item - first < leaders) {                                                                     \
      for (int other = item + leaders; other < first + width; other += leaders)                       \
        value = combine(value, scratch[other]);                                                       \
      scratch[item] = value;                                                                          \
    }                                                                                                 \
    sync_group();                                                                                     \
    value = scratch[first];                                                                           \
    for (int leader = 1; leader < leaders; ++leader) value = combine(value, scratch[first + leader]); \
    sync_group();                                                                                     \
    return value;                                                                                     \
  }

#endif

#define ADD(a, b) ((a) + (b))

DEFINE_REDUCTION(group_sum, float, ADD)
// As fmax, it passes over NaN.
DEFINE_REDUCTION(group_max, float, fmax)
