typedef struct {
  long size[4];
} Shape;

// `double_bits` is the value as an f64, which a device without doubles can store all the same.
kernel void fill(HEADS(tensor), Shape shape, long count, float value, ulong double_bits) {
  const long index = global_item();
  if (index >= count) return;
  const Heads tensor = AS_HEADS(tensor);
  const long row = index / shape.size[3];
  const long matrix = row / shape.size[2];
  const long offset =
      heads_offset(tensor, matrix / shape.size[1], matrix % shape.size[1], row % shape.size[2]) +
      index % shape.size[3] * tensor.channel_stride;
  if (tensor.dtype == DTYPE_F64) {
    ((global ulong*)tensor.data)[offset] = double_bits;
  } else {
    store(value, tensor.data, offset, tensor.dtype);
  }
}
