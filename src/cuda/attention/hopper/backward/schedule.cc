#include "cuda/attention/hopper/backward/schedule.h"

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

Schedule Schedule::plan(const AttentionBackwardProblem& problem, int job_keys, const DeviceInfo& device) {
  const int64_t key_tiles = ceil_div(problem.k_len, job_keys);
  const int64_t query_tiles = ceil_div(problem.q_len, kStepQueries);
  const int64_t slices = problem.batch * problem.kv_heads;
  const KeyVisibility& visibility = problem.visibility;
  const bool is_limited = visibility.right != KeyVisibility::kUnlimited;
  const bool is_band = is_limited && visibility.left != KeyVisibility::kUnlimited;
  // A long and a short job of a triangle make up one of full length.
  const int64_t full_tiles = is_limited && !is_band ? ceil_div(slices * key_tiles, 2) : slices * key_tiles;
  const int64_t band_rows =
      lesser(visibility.left, problem.q_len) + lesser(visibility.right, problem.q_len) + job_keys;
  // Shares of rows would leave a narrow band's job in one piece.
  const Shares shares =
      choose_shares(full_tiles, problem.group_size(), is_band && band_rows < problem.q_len ? 1 : query_tiles,
                    device.multiprocessors);
  const int64_t lanes = slices * shares.heads * shares.rows;
  // Jobs start one every steps / multiprocessors steps, and passing on a turn takes a few.
  const int64_t steps = problem.group_size() / shares.heads * ceil_div(query_tiles, shares.rows);
  const int64_t abreast =
      problem.deterministic && !is_band ? ceil_div(kTurnCost * device.multiprocessors, steps) : 1;
  const int64_t last_lanes =
      is_limited ? lesser(lanes, ceil_div(int64_t{2} * device.multiprocessors, key_tiles)) : 0;
  const int64_t all_last_lanes = lanes - round_down(lanes - last_lanes, abreast);
  // By then the clearing jobs have had time to end.
  const int64_t lanes_ahead =
      greater(all_last_lanes, abreast + ceil_div(int64_t{2} * device.multiprocessors, key_tiles));
  return {.job_keys = job_keys,
          .key_tiles = static_cast<int>(key_tiles),
          .head_shares = static_cast<int>(shares.heads),
          .row_shares = static_cast<int>(shares.rows),
          .share_heads = static_cast<int>(problem.group_size() / shares.heads),
          .share_rows = static_cast<int>(ceil_div(query_tiles, shares.rows) * kStepQueries),
          .lanes = static_cast<int>(lanes),
          .abreast = static_cast<int>(abreast),
          .last_lanes = static_cast<int>(all_last_lanes),
          .heads_ahead = static_cast<int>(lesser(slices, ceil_div(lanes_ahead, lanes / slices) + 1))};
}

}  // namespace seqkern::cuda::hopper::backward
