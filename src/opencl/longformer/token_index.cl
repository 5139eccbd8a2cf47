// Each token's role, and the list of the global ones. An item has 1 + 2 * length ints: the number of global
// tokens, which is -1 if its roles are invalid; the roles; and the global tokens in rising order.

// As the C++ enum TokenRole. A set of roles has bit 1 << role for each.
#define ROLE_ORDINARY 0
#define ROLE_GLOBAL 1
#define ROLE_PADDING 2
#define ROLE_INVALID 3

typedef struct {
  const global int* roles;  // Null in plain attention.
  const global int* globals;
  int global_count, valid;
} TokenIndex;

INLINE long token_index_offset(long item, int length) { return item * (1 + 2L * length); }

INLINE TokenIndex token_index_of(const global int* all, long item, int length) {
  TokenIndex index = {0, 0, 0, true};
  if (all) {
    const global int* own = all + token_index_offset(item, length);
    index.roles = own + 1;
    index.globals = own + 1 + length;
    index.global_count = max(own[0], 0);
    index.valid = own[0] >= 0;
  }
  return index;
}

INLINE bool has_role(TokenIndex index, int token, int roles) {
  return roles >> (index.roles ? index.roles[token] : ROLE_ORDINARY) & 1;
}
