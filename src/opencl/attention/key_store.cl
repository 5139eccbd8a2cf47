// Where a sequence's keys and values lie in pages: the mirror of backend/attention/key_store.h.
#include "attention/steps.cl"

typedef struct {
  Vector pages;  // Absent where keys lie in order.
  long row_bytes;
  int page_size, pool_pages;
} KeyStore;

#define KEY_STORE VECTOR(pages), long row_bytes, int page_size, int pool_pages
#define AS_KEY_STORE \
  { AS_VECTOR(pages), row_bytes, page_size, pool_pages }

// The batch and token coordinates of `count` keys, in k and in v: both -1 for a negative key, or a page
// outside the pool.
INLINE void place_keys(int2* places, KeyStore store, long sequence, const int* keys, int count) {
  store.pages.data += sequence * store.row_bytes;
  UNROLL for (int index = 0; index < count; ++index) {
    const uint key = max(keys[index], 0);
    places[index] = (int2)(key / store.page_size, key % store.page_size);
  }
  // The usual type is tested once, so that the loads are under way together.
  if (store.pages.dtype == DTYPE_I32) {
    UNROLL for (int index = 0; index < count; ++index) {
      places[index].x = ELEMENT(int, store.pages.data, places[index].x* store.pages.stride);
    }
  } else {
    UNROLL for (int index = 0; index < count; ++index) {
      places[index].x = clamp(vector_integer(store.pages, places[index].x), -1L, (long)INT_MAX);
    }
  }
  UNROLL for (int index = 0; index < count; ++index) {
    if (keys[index] < 0 || places[index].x < 0 || places[index].x >= store.pool_pages) places[index] = -1;
  }
}
