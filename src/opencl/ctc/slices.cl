// Filtering a list in order: each work-item counts what it keeps of its slice, and learns where that goes.

typedef struct {
  long begin, end;
} Range;

INLINE Range own_slice(Range whole) {
  const long size = (max(whole.end - whole.begin, 0L) + GROUP - 1) / GROUP;
  const long begin = whole.begin + get_local_id(0) * size;
  const Range slice = {begin, min(begin + size, whole.end)};
  return slice;
}

#define SEGMENT 16
#define SEGMENTS ((GROUP + SEGMENT - 1) / SEGMENT)

// The sum of the counts before this work-item's, and that of all. `scratch` has GROUP + SEGMENTS elements.
INLINE long2 sum_before(long count, local long* scratch) {
  const int own = get_local_id(0);
  scratch[own] = count;
  sync_group();
  if (own < SEGMENTS) {
    long sum = 0;
    for (int other = own * SEGMENT; other < min((own + 1) * SEGMENT, GROUP); ++other) sum += scratch[other];
    scratch[GROUP + own] = sum;
  }
  sync_group();
  long2 sums = 0;
  for (int other = own / SEGMENT * SEGMENT; other < own; ++other) sums.x += scratch[other];
  for (int segment = 0; segment < SEGMENTS; ++segment) {
    if (segment < own / SEGMENT) sums.x += scratch[GROUP + segment];
    sums.y += scratch[GROUP + segment];
  }
  sync_group();
  return sums;
}
