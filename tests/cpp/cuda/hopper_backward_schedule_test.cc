// The Hopper backward's division of work is host code too. A wrong turn would hang a GPU, so check it here.
#include <gtest/gtest.h>

#include <map>
#include <random>
#include <set>
#include <tuple>

#include "cuda/attention/hopper/backward/jobs.h"

namespace seqkern::cuda::hopper::backward {
namespace {

struct Case {
  AttentionBackwardProblem problem{};
  Jobs jobs{};

  explicit Case(int seed, int most_heads = 3) {
    std::mt19937 random(seed);
    const auto between = [&](int low, int high) { return std::uniform_int_distribution(low, high)(random); };
    const auto side = [&] { return between(0, 1) == 0 ? KeyVisibility::kUnlimited : between(0, 200); };
    problem.batch = between(1, 3);
    problem.kv_batch = between(0, 1) == 0 ? 1 : problem.batch;
    problem.kv_heads = between(1, most_heads);
    problem.q_heads = problem.kv_heads * between(1, 6);
    problem.q_len = between(1, 1500);
    problem.k_len = between(1, 700);
    problem.visibility.left = side();
    problem.visibility.right = side();
    problem.visibility.q_offset = between(-300, 300);
    problem.deterministic = between(0, 1) == 0;
    DeviceInfo device{};
    device.multiprocessors = between(1, 132);
    WorkspaceCarver carver;
    Scheduler scheduler(problem, carver);
    jobs = Jobs::plan(problem, 64 * between(1, 2), device, scheduler);
  }

  Job job(int ticket) const { return jobs.job(jobs.schedule.work(ticket), problem); }
};

constexpr int kCases = 200;

TEST(HopperBackwardSchedule, VisitsEachTileWithAVisibleScoreOnceAndNoOther) {
  for (int seed = 0; seed < kCases; ++seed) {
    const Case drawn(seed);
    const AttentionBackwardProblem& problem = drawn.problem;
    const Jobs& jobs = drawn.jobs;
    using Tile = std::tuple<int64_t, int64_t, int64_t, int64_t>;
    std::set<Tile> expected;
    for (int64_t query = 0; query < problem.q_len; ++query) {
      const Range keys = problem.pattern(0).keys_of(query);
      if (keys.empty()) continue;
      for (int64_t key = round_down(keys.begin, jobs.job_keys); key < keys.end; key += jobs.job_keys) {
        expected.emplace(0, 0, round_down(query, kStepQueries), key);
      }
    }
    std::set<Tile> visited;
    for (int ticket = 0; ticket < jobs.schedule.tickets(); ++ticket) {
      const Job job = drawn.job(ticket);
      job.steps.for_each(problem.deterministic, [&](int head, int query) {
        EXPECT_EQ(head / problem.group_size(), job.kv_head) << seed;
        EXPECT_TRUE(job.index < problem.batch && head < problem.q_heads) << seed;
        EXPECT_TRUE(expected.contains({0, 0, query, job.first_key})) << seed;
        EXPECT_TRUE(visited.emplace(job.index, head, query, job.first_key).second) << seed;
      });
    }
    ASSERT_EQ(std::ssize(visited), std::ssize(expected) * problem.batch * problem.q_heads) << seed;
  }
}

TEST(HopperBackwardSchedule, ClearsSumsWithLowerTicketsThanAddToThem) {
  for (int seed = 0; seed < kCases; ++seed) {
    const Case drawn(seed, 40);
    const Jobs& jobs = drawn.jobs;
    const size_t jobs_of_each = jobs.schedule.tickets() / jobs.key_heads;
    std::map<int64_t, std::set<int>> places;
    for (int ticket = 0; ticket < jobs.schedule.tickets(); ++ticket) {
      const Job job = drawn.job(ticket);
      const int64_t head = job.key_head;
      ASSERT_EQ(jobs.of_each_key_head(job, jobs.job_keys), jobs_of_each) << seed;
      ASSERT_TRUE(head < jobs.heads_ahead || places[head - jobs.heads_ahead].size() == jobs_of_each) << seed;
      ASSERT_LT(job.place, jobs_of_each) << seed;
      places[head].insert(job.place);
    }
  }
}

TEST(HopperBackwardSchedule, GivesTurnsInTheOrderOfTickets) {
  for (int seed = 0; seed < kCases; ++seed) {
    const Case drawn(seed);
    const Jobs& jobs = drawn.jobs;
    std::map<std::tuple<int, int, int>, int> query_turns;
    std::map<std::tuple<int, int, int>, int> key_turns;
    for (int ticket = 0; ticket < jobs.schedule.tickets(); ++ticket) {
      const Job job = drawn.job(ticket);
      const int kv_item = drawn.problem.kv_batch == 1 ? 0 : job.index;
      ASSERT_EQ(job.turn, (key_turns[{kv_item, job.kv_head, job.first_key}]++)) << seed;
      ASSERT_TRUE(job.turn == 0 || jobs.share_keys(drawn.problem)) << seed;
      job.steps.for_each(drawn.problem.deterministic, [&](int head, int query) {
        EXPECT_EQ(job.turn_at(query, jobs.job_keys), (query_turns[{job.index, head, query}]++)) << seed;
      });
    }
  }
}

}  // namespace
}  // namespace seqkern::cuda::hopper::backward
