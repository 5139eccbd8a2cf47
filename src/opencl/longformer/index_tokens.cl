#include "longformer/token_index.cl"

INLINE Vector row_of(Vector first_item, long item_bytes, long item) {
  if (first_item.data) first_item.data += item * item_bytes;
  return first_item;
}

// As TokenRoles::role.
INLINE int role_of(Vector is_global, Vector mask, int token) {
  if (mask.data && mask.dtype >= DTYPE_F16) {
    const float value = vector_real(mask, token);
    if (value != 0) return value < 0 ? ROLE_PADDING : ROLE_INVALID;
  } else if (mask.data) {
    const long value = vector_integer(mask, token);
    if (value <= 0) return value == 0 ? ROLE_PADDING : ROLE_INVALID;
  }
  return is_global.data && vector_integer(is_global, token) != 0 ? ROLE_GLOBAL : ROLE_ORDINARY;
}

// A work-group to an item. All find roles side by side, and then each lists the global tokens of one stretch.
kernel GROUP_OF(GROUP_SIZE) void index_tokens(VECTOR(is_global), long is_global_item_bytes, VECTOR(mask),
                                              long mask_item_bytes, int length, long most_globals,
                                              BUFFER(index)) {
  local int counts[GROUP_SIZE];  // Negative for a stretch with an invalid role.
  const int lane = get_local_id(0);
  const long item = get_group_id(0);
  const Vector is_global = row_of(AS_VECTOR(is_global), is_global_item_bytes, item);
  const Vector mask = row_of(AS_VECTOR(mask), mask_item_bytes, item);
  global int* own = AS_POINTER(int, index) + token_index_offset(item, length);
  global int* roles = own + 1;
  for (int token = lane; token < length; token += GROUP_SIZE) roles[token] = role_of(is_global, mask, token);
  barrier(CLK_GLOBAL_MEM_FENCE);

  const int stretch = (length + GROUP_SIZE - 1) / GROUP_SIZE;
  const int end = min((lane + 1) * stretch, length);
  int count = 0;
  bool valid = true;
  for (int token = lane * stretch; token < end; ++token) {
    count += roles[token] == ROLE_GLOBAL;
    valid &= roles[token] != ROLE_INVALID;
  }
  counts[lane] = valid ? count : -1;
  sync_group();

  int rank = 0;
  for (int other = 0; other < lane; ++other) {
    rank += max(counts[other], 0);
    valid &= counts[other] >= 0;
  }
  if (lane == GROUP_SIZE - 1) own[0] = valid && rank + count <= most_globals ? rank + count : -1;
  for (int token = lane * stretch; token < end && count > 0; ++token) {
    if (roles[token] == ROLE_GLOBAL) roles[length + rank++] = token;
  }
}
