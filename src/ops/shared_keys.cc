#include "ops/shared_keys.h"

#include <initializer_list>

namespace seqkern {
namespace {

// For a key head. An item with more fills whole tiles, and its time goes into the products.
constexpr int64_t kMostRowsOfItem = 128;

// What kernels can index.
constexpr int64_t kMostRows = (int64_t{1} << 29) - 1;

// A mask that differs among the items could let a NaN that one of them sees reach the others.
bool are_items_alike(const AttentionProblem& problem) {
  return problem.k.batch_stride == 0 && problem.v.batch_stride == 0 && problem.mask.batch_stride == 0 &&
         problem.mask.token_stride == 0 && !problem.visibility.kv_lengths && !problem.visibility.q_offsets &&
         !problem.packing && !problem.has_dropout && !problem.distance_bias && !problem.has_mask_blocks();
}

// False where the rows of all items are not evenly spaced.
template <class Void>
bool join_items(BasicHeadsView<Void>& view, int64_t queries) {
  if (queries == 1) view.token_stride = view.batch_stride;
  const bool is_even = view.batch_stride == queries * view.token_stride;
  view.batch_stride = 0;
  return is_even;
}

}  // namespace

AttentionProblem with_items_as_rows(const AttentionProblem& problem) {
  const int64_t queries = problem.q_len;
  const int64_t rows = queries * problem.group_size();
  if (problem.batch == 1 || problem.batch_invariant || rows > kMostRowsOfItem ||
      problem.batch > kMostRows / rows || !are_items_alike(problem))
    return problem;
  const KeyPattern band = problem.pattern(0);
  const Range keys = band.keys_of_any({0, queries});
  if (keys.empty() || !band.keys_of_all({0, queries}).contains(keys)) return problem;

  AttentionProblem joined = problem;
  if (!join_items(joined.q, queries) || !join_items(joined.out, queries) ||
      !join_items(joined.lse, queries) || !join_items(joined.out_remainder, queries))
    return problem;
  joined.batch = joined.kv_batch = 1;
  joined.q_len = problem.batch * queries;
  joined.k_len = keys.size();
  for (ConstHeadsView* view : {&joined.k, &joined.v, &joined.k_scale.rows, &joined.v_scale.rows}) {
    if (*view) view->data = view->at(0, 0, keys.begin);
  }
  if (problem.mask) joined.mask.data = problem.mask.at(0, 0, 0, keys.begin);
  joined.visibility = {};
  return joined;
}

}  // namespace seqkern
