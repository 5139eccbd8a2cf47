// The jobs of Longformer's Hopper backward, over a token index that is built here on the host.
#include <gtest/gtest.h>

#include <algorithm>
#include <cstdlib>
#include <random>
#include <vector>

#include "cuda/longformer/hopper/backward_jobs.h"

namespace seqkern::cuda::hopper::backward {
namespace {

// One item with one head, whose special tokens are all global.
struct Item {
  AttentionInputs inputs{};
  std::vector<uint32_t> special;
  std::vector<int> positions;
  std::vector<bool> is_global;
  int count = 0;

  explicit Item(int seed) {
    std::mt19937 random(seed);
    const auto between = [&](int low, int high) { return std::uniform_int_distribution(low, high)(random); };
    const int length = between(1, 1300);
    const int percent_global = between(0, 1) == 0 ? between(0, 2) : between(0, 100);
    inputs.q_heads = 1;
    inputs.visibility.left = between(0, 1) == 0 ? between(0, 100) : between(0, 2000);
    special.assign((length + TokenIndex::kSpareTokens) / 32, ~0U);
    for (int token = 0; token < length; ++token) {
      is_global.push_back(between(1, 100) <= percent_global);
      if (is_global.back()) {
        positions.push_back(token);
      } else {
        special[token / 32] &= ~(1U << token % 32);
      }
    }
    count = static_cast<int>(positions.size());
  }
};

// Counts the job's scores in a matrix of keys by queries.
void count_scores(const Job& job, const Item& item, std::vector<std::vector<int>>& visits) {
  const auto length = static_cast<int>(visits.size());
  for (int row = 0; row < kMostJobKeys; ++row) {
    if (job.hides(row)) continue;
    const int key = job.first_key + row;
    auto& of_key =
        visits.at(job.is_gathered ? item.positions.at(job.first_key + GatheredTile::key_in(row)) : key);
    job.steps.for_each(false, [&](int /*head*/, int first_query) {
      for (int query = first_query; query < std::min(first_query + kStepQueries, length); ++query)
        of_key[query] += key >= query + job.first_shift && key <= query + job.last_shift ? 1 : 0;
    });
  }
}

TEST(HopperLongformerSchedule, MeetsEachKeyOfTheBandAndEachOfManyGlobalKeysOnce) {
  for (int seed = 0; seed < 30; ++seed) {
    Item item(seed);
    const auto length = static_cast<int>(item.is_global.size());
    TokenIndex tokens{};
    tokens.length = length;
    tokens.special_bits = item.special.data();
    tokens.counts = &item.count;
    Jobs band{};
    band.key_heads = 1;
    band.schedule = Schedule::dense(1, 1, ceil_div(length, kMostJobKeys));
    // Another item may have more global tokens.
    const LongformerJobs schedule{band, item.inputs, tokens,
                                  LongformerJobs::tiles_needed(tokens, 0) + seed % 2};

    std::vector visits(length, std::vector<int>(length));
    for (int ticket = 0; ticket < schedule.count(); ++ticket)
      count_scores(schedule.job(ticket), item, visits);
    for (int key = 0; key < length; ++key) {
      for (int query = 0; query < length; ++query) {
        const bool is_seen = item.is_global[key] ? tokens.has_many_globals(0)
                                                 : std::abs(key - query) <= item.inputs.visibility.left;
        ASSERT_EQ(visits[key][query], is_seen ? 1 : 0)
            << "seed " << seed << ", key " << key << ", query " << query;
      }
    }
  }
}

}  // namespace
}  // namespace seqkern::cuda::hopper::backward
