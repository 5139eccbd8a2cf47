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

// The batch and token coordinates of a key, in k and in v. The first is -1 for a page outside the pool.
INLINE int2 key_place(KeyStore store, long sequence, int key) {
  store.pages.data += sequence * store.row_bytes;
  const int entry = key / store.page_size;
  const long page = vector_integer(store.pages, entry);
  return (int2)(page >= 0 && page < store.pool_pages ? (int)page : -1, key - entry * store.page_size);
}
