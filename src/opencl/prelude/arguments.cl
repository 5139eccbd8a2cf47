// Parameters for what opencl/arguments.h passes. Each upper-case name declares one in a kernel's signature,
// and its partner gives the value in the body. An absent buffer or view has null data.

// A pointer is a buffer and an offset in bytes. No other argument may write what is READ_ONLY.
#define BUFFER(name) global char *name##_buffer, long name##_offset
#define READ_ONLY(name) const global char* restrict name##_buffer, long name##_offset
#define AS_POINTER(T, name) ((global T*)(name##_buffer + name##_offset))

#define SCALAR(T, name) READ_ONLY(name), T name##_value
#define AS_SCALAR(T, name) (name##_buffer ? *AS_POINTER(const T, name) : name##_value)

// A view's offset and type share a word, since a kernel's parameters may have only 1,024 bytes.
INLINE long offset_in(long start) { return start >> 8; }
INLINE int dtype_in(long start) { return (int)start & 0xFF; }

typedef struct {
  long start, stride;
} VectorLayout;

typedef struct {
  const global char* data;
  long stride;
  int dtype;
} Vector;

#define VECTOR(name) const global char *name##_buffer, VectorLayout name##_layout
#define AS_VECTOR(name) make_vector(name##_buffer, name##_layout)

INLINE Vector make_vector(const global char* buffer, VectorLayout layout) {
  const Vector vector = {buffer + offset_in(layout.start), layout.stride, dtype_in(layout.start)};
  return vector;
}

INLINE long vector_integer(Vector vector, long index) {
  return load_integer(vector.data, index * vector.stride, vector.dtype);
}
INLINE float vector_real(Vector vector, long index) {
  return load_real(vector.data, index * vector.stride, vector.dtype);
}

typedef struct {
  long start, batch_stride, head_stride, token_stride, channel_stride;
} HeadsLayout;

typedef struct {
  global char* data;
  long batch_stride, head_stride, token_stride, channel_stride;
  int dtype;
} Heads;

#define HEADS(name) global char *name##_buffer, HeadsLayout name##_layout
#define AS_HEADS(name) make_heads(name##_buffer, name##_layout)

INLINE Heads make_heads(global char* buffer, HeadsLayout layout) {
  const Heads heads = {buffer + offset_in(layout.start),
                       layout.batch_stride,
                       layout.head_stride,
                       layout.token_stride,
                       layout.channel_stride,
                       dtype_in(layout.start)};
  return heads;
}

INLINE long heads_offset(Heads heads, long batch, long head, long token) {
  return batch * heads.batch_stride + head * heads.head_stride + token * heads.token_stride;
}
