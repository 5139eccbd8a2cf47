#include "cuda/attention/hopper/backward/jobs.h"

#include <algorithm>
#include <limits>

namespace seqkern::cuda::hopper::backward {
namespace {

// What a job costs besides its steps, in steps: more if its gradients go through f32 sums.
constexpr int64_t kJobCost = 1;
constexpr int64_t kSharedJobCost = 6;
constexpr int64_t kTurnCost = 3;

struct Shares {
  int64_t heads = 1;
  int64_t rows = 1;
};

// Dividing a key tile's steps among several jobs pays where there are too few tiles to fill the device.
Shares choose_shares(int64_t tiles, int64_t group_size, int64_t query_tiles, int64_t multiprocessors) {
  Shares best;
  int64_t best_time = std::numeric_limits<int64_t>::max();
  const auto consider = [&](Shares shares) {
    const int64_t count = shares.heads * shares.rows;
    const int64_t steps = group_size / shares.heads * ceil_div(query_tiles, shares.rows);
    const int64_t time =
        ceil_div(tiles * count, multiprocessors) * (steps + (count > 1 ? kSharedJobCost : kJobCost));
    if (time < best_time) {
      best = shares;
      best_time = time;
    }
  };
  // With this many jobs a block, the last round wastes little.
  const int64_t most_shares = ceil_div(8 * multiprocessors, tiles);
  for (int64_t heads = 1; heads <= std::min(group_size, most_shares); ++heads) {
    if (group_size % heads != 0) continue;
    for (int64_t rows = 1; rows <= std::min(query_tiles, most_shares / heads); rows *= 2)
      consider({heads, rows});
  }
  return best;
}

}  // namespace

Jobs Jobs::plan(const AttentionBackwardProblem& problem, int job_keys, const DeviceInfo& device,
                Scheduler& scheduler) {
  const int64_t queries = typical_queries(problem);
  const int64_t key_tiles = ceil_div(typical_keys(problem), job_keys);
  const int64_t query_tiles = ceil_div(queries, kStepQueries);
  const int64_t slices = problem.batch * problem.kv_heads;
  const KeyVisibility& visibility = problem.visibility;
  const bool is_limited = visibility.right != KeyVisibility::kUnlimited;
  const bool is_band = is_limited && visibility.left != KeyVisibility::kUnlimited;
  // A long and a short job of a triangle make up one of full length.
  const int64_t full_tiles = is_limited && !is_band ? ceil_div(slices * key_tiles, 2) : slices * key_tiles;
  const int64_t band_rows = lesser(visibility.left, queries) + lesser(visibility.right, queries) + job_keys;
  // Shares of rows would leave a narrow band's job in one piece.
  const Shares shares =
      choose_shares(full_tiles, problem.group_size(), is_band && band_rows < queries ? 1 : query_tiles,
                    device.multiprocessors);
  const int64_t lanes_each = shares.heads * shares.rows;
  // Few lanes side by side keep their queries in L2. More let a job get ahead of the one that waits for its
  // turns: jobs start one every steps / multiprocessors steps, and passing on a turn takes a few.
  const int64_t steps = problem.group_size() / shares.heads * ceil_div(query_tiles, shares.rows);
  const int64_t abreast =
      problem.deterministic && !is_band ? ceil_div(kTurnCost * device.multiprocessors, steps) : 1;
  const int64_t two_rounds = ceil_div(int64_t{2} * device.multiprocessors, key_tiles);
  const int64_t last_abreast = is_limited ? greater(two_rounds, abreast) : 0;
  // By then the clearing jobs have had time to end.
  const int64_t heads_ahead = ceil_div(abreast + two_rounds, lanes_each) + 1;
  const int64_t key_heads = problem.sequences() * problem.kv_heads;
  return {.schedule =
              scheduler.add({Side::kKeys, job_keys, problem.kv_heads * lanes_each, {abreast, last_abreast}}),
          .job_keys = job_keys,
          .group = Divisor(problem.group_size()),
          .head_shares = static_cast<int>(shares.heads),
          .row_shares = static_cast<int>(shares.rows),
          .key_heads = static_cast<int>(key_heads),
          .heads_ahead = static_cast<int>(lesser(key_heads, heads_ahead))};
}

}  // namespace seqkern::cuda::hopper::backward
