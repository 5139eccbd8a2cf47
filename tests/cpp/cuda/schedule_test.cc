// Tickets are resolved by code that the host can run too, here on a list that is made by hand.
#include "cuda/attention/schedule.h"

#include <gtest/gtest.h>

#include <random>
#include <set>
#include <tuple>
#include <vector>

namespace seqkern::cuda {
namespace {

using Place = std::tuple<int, int, int, int>;

void expect_each_work_once(const Schedule& schedule, uint32_t heads, const std::vector<Listing>& sequences,
                           int seed) {
  std::multiset<Place> expected;
  for (const Listing& sequence : sequences) {
    for (uint32_t number = 0; number < heads * sequence.tiles * sequence.splits; ++number) {
      expected.emplace(sequence.rank, number / sequence.splits / sequence.tiles,
                       number / sequence.splits % sequence.tiles, number % sequence.splits);
    }
  }
  std::multiset<Place> found;
  for (int ticket = 0; ticket < schedule.tickets() + 5; ++ticket) {
    const Work work = schedule.work(ticket);
    EXPECT_EQ(work.exists(), ticket < std::ssize(expected)) << seed;
    if (work.exists()) found.emplace(work.item, work.head, work.tile, work.split);
  }
  EXPECT_EQ(found, expected) << seed;
}

TEST(Schedule, GivesEachWorkOneTicket) {
  for (int seed = 0; seed < 300; ++seed) {
    std::mt19937 random(seed);
    const auto between = [&](uint32_t low, uint32_t high) {
      return std::uniform_int_distribution(low, high)(random);
    };
    const bool is_listed = seed % 2 != 0;
    const auto items = static_cast<int>(between(1, 4));
    const uint32_t heads = between(1, 9);
    const Order order{between(1, 12), between(0, 12)};
    std::vector<Listing> sequences;
    std::vector<Listing> list;
    Listing own{0, 0, between(1, 5), between(1, 3), 0};
    for (; own.rank < items; ++own.rank) {
      if (is_listed) own = {own.rank, static_cast<uint32_t>(list.size()), between(0, 5), between(1, 3), 0};
      sequences.push_back(own);
      list.insert(list.end(), size_t{own.tiles} * own.splits, own);
    }
    list.push_back({-1, 0, 0, 0, 0});
    expect_each_work_once(is_listed ? Schedule::listed(heads, order, list.data(), std::ssize(list), nullptr)
                                    : Schedule::dense(items, heads, own.tiles, order, own.splits),
                          heads, sequences, seed);
  }
}

TEST(RowRuns, KeepPackedSequencesApart) {
  const std::vector<int> starts{0, 3, 3, 4, 19, 35, 36, 100, 117};  // With the two margins.
  AttentionInputs inputs{};
  inputs.batch = std::ssize(starts) - 3;
  inputs.packing.q_starts.data = starts.data();
  const auto runs = RowRuns<16>::of(inputs, inputs.batch, 2, starts.back());
  std::set<uint32_t> taken;
  for (int number = 0; number + 1 < std::ssize(starts); ++number) {
    for (int head = 0; head < 2; ++head) {
      for (int row = 0; row < starts[number + 1] - starts[number]; row += 16)
        EXPECT_TRUE(taken.insert(runs.at(runs.first(number - 1, starts[number]), head, row)).second);
    }
  }
  EXPECT_LT(*taken.rbegin(), runs.count);
}

}  // namespace
}  // namespace seqkern::cuda
