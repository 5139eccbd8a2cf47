// An operand's way to local memory in the tiled kernel. Its lines are the rows of x, or the columns of y. In
// each step a work-item fetches two quads, SIDE / 2 lines apart: four terms of a line where those are a
// vector, and otherwise one term of four lines.
#include "matmul/product.cl"

#define HALF (SIDE / 2)
#define DEPTH (SIDE / 8)
// Local memory holds a step term by term. The padding spreads the terms of a line over the banks.
#define PITCH (SIDE + 4)

typedef struct {
  const global Bits* data;
  const local long* starts;  // The offsets of its lines, from the first that this work-item reads.
  int term;
  int place;  // In local memory.
  bool by_vectors, holds_terms;
  // In the present step:
  bool exists;
  // The quads if they are vectors, and else `first` is the term in a line at 0.
  const global Bits *first, *second;
} Loader;

typedef struct {
  Bits4 first, second;
} Quads;

INLINE Loader make_loader(const global Bits* data, const local long* starts, QuadReading reading) {
  const int item = get_local_id(0);
  // Neighbouring work-items read neighbours in memory.
  const bool holds_terms = reading.along_depth && reading.by_vectors;
  const int term = holds_terms ? item % (DEPTH / 4) * 4 : reading.along_depth ? item % DEPTH : item / DEPTH;
  const int line = holds_terms ? item / (DEPTH / 4) : (reading.along_depth ? item / DEPTH : item % DEPTH) * 4;
  const Loader loader = {data,  starts + line, term, term * PITCH + line, reading.by_vectors, holds_terms,
                         false, data,          data};
  return loader;
}

// To a step of `terms`, in which the work-item's term is at `offset`.
INLINE void seek(Loader* loader, long offset, int terms) {
  loader->exists = loader->term < terms;
  loader->first = loader->data + offset + (loader->by_vectors ? loader->starts[0] : 0);
  loader->second = loader->data + offset + loader->starts[HALF];
}

// The short way to the next step, if both lie wholly in one run of k.
INLINE void advance(Loader* loader, long distance) {
  loader->first += distance;
  loader->second += distance;
}

INLINE Bits4 gather(const global Bits* data, const local long* starts) {
  return (Bits4)(data[starts[0]], data[starts[1]], data[starts[2]], data[starts[3]]);
}

INLINE Quads fetch(const Loader* loader) {
  Quads quads = {(Bits4)(0), (Bits4)(0)};
  if (loader->exists && loader->by_vectors) {
    quads.first = AS_BITS4(load_words(loader->first, OPERAND_SIZE, HAS_FEW_ROWS));
    quads.second = AS_BITS4(load_words(loader->second, OPERAND_SIZE, HAS_FEW_ROWS));
  } else if (loader->exists) {
    quads.first = gather(loader->first, loader->starts);
    quads.second = gather(loader->first, loader->starts + HALF);
  }
  return quads;
}

INLINE void put_quad(local Sum* to, Sum4 quad, bool holds_terms) {
  if (holds_terms) {
    to[0] = quad.x;
    to[PITCH] = quad.y;
    to[2 * PITCH] = quad.z;
    to[3 * PITCH] = quad.w;
  } else {
    *(local Sum4*)to = quad;
  }
}

INLINE void put(local Sum4* step, const Loader* loader, Sum4 first, Sum4 second, int halves) {
  put_quad((local Sum*)step + loader->place, first, loader->holds_terms);
  if (halves == 2) put_quad((local Sum*)step + loader->place + HALF, second, loader->holds_terms);
}
