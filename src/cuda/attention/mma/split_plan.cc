#include "cuda/attention/mma/split_plan.h"

#include <new>

#include "cuda/attention/mma/operands.h"

namespace seqkern::cuda::mma {
namespace {

constexpr int64_t kWorkspaceLimit = int64_t{30} << 20;

// With few rows the time is that of the longest sequence, unless splits follow the real lengths. Finding them
// takes a while, which short ones would not earn back.
bool is_ragged(const AttentionInputs& inputs, const BlockShape& shape) {
  constexpr int64_t kFewestKeys = 2048;
  return shape.streams && (inputs.batch_invariant || (inputs.visibility.kv_lengths && inputs.batch > 1 &&
                                                      key_span(inputs) >= kFewestKeys));
}

FewSequences few_sequences(const AttentionInputs& inputs, const BlockShape& shape) {
  if (!shape.finds_own_jobs || !is_ragged(inputs, shape) || inputs.packing || inputs.batch > kWarpSize)
    return {};
  return {static_cast<int>(ceil_div(inputs.group_size() * inputs.q_len, shape.rows))};
}

// Of all sequences together, if each had one query. Packed keys give the most when shared out evenly.
int64_t most_own_splits(const AttentionInputs& inputs) {
  const int64_t keys = lesser(key_span(inputs), typical_keys(inputs));
  return inputs.batch * (Cut::own_splits(keys) + 1);
}

// The size of a cluster that ends sooner than `splits` and their merge, or 1.
int best_cluster(const BlockShape& shape, int64_t blocks, int64_t tiles, int splits) {
  for (int size = shape.most_cluster_blocks; size > 1; size /= 2) {
    // A cluster lies in one group of multiprocessors, and larger ones leave some of each group over.
    if (size > tiles || blocks * size > shape.waves.most_blocks * (size > 2 ? 7 : 8) / 8) continue;
    const int64_t rival = ceil_div(tiles, splits) + (splits > 1 ? Waves::kTilesPerMerge : 0);
    return ceil_div(tiles, size) < rival ? size : 1;
  }
  return 1;
}

}  // namespace

SplitPlan::SplitPlan(const AttentionProblem& problem, const BlockShape& shape, std::byte* workspace)
    : few_(few_sequences(problem, shape)),
      carver_(workspace),
      scheduler_(problem, carver_, is_ragged(problem, shape) && few_.tiles == 0),
      tile_rows_(shape.rows),
      parameters_{problem, score_rule_of(problem), {}, {}, PageTable::of(problem.store)} {
  SplitResults& splits = parameters_.splits;
  splits.width = SplitResults::width_for(problem.value_dim);
  const auto slot_bytes = static_cast<int64_t>(splits.width * sizeof(float) + sizeof(SplitResults::Row));
  const int64_t most_slots = kWorkspaceLimit / slot_bytes / problem.q_heads;  // For each head.
  const int64_t columns = ceil_div(key_span(problem), shape.columns);
  const int64_t blocks = stored_items(problem) * problem.kv_heads * shape.slices *
                         ceil_div(problem.group_size() * problem.q_len, shape.rows);

  Cut cut = cut_of(problem, Side::kQueries, shape.rows);
  if (shape.streams) cut.order.abreast = problem.kv_heads;  // The heads of a token often lie side by side.
  int64_t slots = 0;
  if (problem.batch_invariant) {
    splits.count = shape.streams ? Cut::own_splits(key_span(problem)) : 1;
    slots = most_own_splits(problem) +
            lesser(problem.total_queries(), problem.sequences() * most_queries(problem));
    if (may_split() && slots * problem.q_heads > INT32_MAX / splits.width) throw std::bad_alloc();
    cut.splits = static_cast<int>(1 + most_own_splits(problem) * ceil_div(problem.group_size(), shape.rows));
  } else if (!scheduler_.is_listed() && few_.tiles == 0) {
    const int64_t most = lesser(most_slots / problem.total_queries(), Cut::kMostSplits);
    splits.count = cut.splits = shape.waves.best_split_count(blocks, columns, most);
    if (problem.group_size() * problem.q_len <= shape.rows)
      cluster_blocks_ = best_cluster(shape, blocks, columns, splits.count);
    if (cluster_blocks_ > 1) {
      cut.splits = cluster_blocks_;
      splits.count = 1;
      cut.order = {};
    }
    slots = problem.total_queries() * splits.count;
  } else if (shape.streams ? !attends_to_itself(problem) : blocks < shape.waves.most_blocks) {
    // Rounding up gives a sequence that is split at most twice its share of the works.
    const int64_t rows_each = 2 * lesser(shape.rows, problem.group_size() * most_queries(problem));
    const int64_t wanted = shape.waves.most_blocks / (problem.kv_heads * shape.slices);
    cut.splits =
        static_cast<int>(clamped(wanted, 1, greater(most_slots * problem.group_size() / rows_each, 1)));
    cut.fewest_keys = static_cast<int>(2 * shape.waves.tiles_per_start * shape.columns);
    splits.count = static_cast<int>(
        lesser(lesser(cut.splits, Cut::kMostSplits), ceil_div(key_span(problem), cut.fewest_keys)));
    slots = ceil_div(rows_each * cut.splits, problem.group_size());
  }
  if (!may_split()) cut.splits = cluster_blocks_;
  few_.works = cut.splits;
  few_.fewest_keys = may_split() ? cut.fewest_keys : INT32_MAX;
  const int64_t places = problem.batch * few_.tiles + (may_split() ? cut.splits : 0);
  parameters_.blocks = Blocks::of(
      problem, few_.tiles > 0 ? Schedule::dense(1, cut.heads, places, cut.order) : scheduler_.add(cut),
      shape.slices);
  if (!may_split()) return;
  splits.rows = carver_.take<SplitResults::Row>(slots, problem.q_heads);
  splits.values = carver_.take<float>(slots * problem.q_heads, splits.width);
}

}  // namespace seqkern::cuda::mma
