#include "planner/solver/knapsack.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <random>

namespace partita {
namespace {

using ::testing::ElementsAre;

// A block is kept or recomputed, on the device or on the host.
Knapsack::Group Blocks(int items, double bytes, double redo_seconds, double copy_seconds) {
  return {items,
          {{0, bytes},
           {redo_seconds, bytes / 4},
           {copy_seconds, 0, bytes},
           {redo_seconds + copy_seconds / 4, 0, bytes / 4}}};
}

double BestOfAll(const Knapsack& knapsack, size_t group = 0, size_t option = 0, int placed = 0,
                 Demand total = {}) {
  if (!knapsack.Holds(total)) return kInfeasible;
  if (group == knapsack.groups.size()) return total.seconds;
  const auto& [items, options] = knapsack.groups[group];
  if (placed == items) return BestOfAll(knapsack, group + 1, 0, 0, total);
  if (option == options.size()) return kInfeasible;
  const double without = BestOfAll(knapsack, group, option + 1, placed, total);
  total.Add(options[option]);
  return std::min(without, BestOfAll(knapsack, group, option, placed + 1, total));
}

TEST(Knapsack, FillsBothLimitsWithThreeOptions) {
  const Knapsack knapsack{{Blocks(10, 4, 8, 1)}, 12, 16};
  const Knapsack::Packing packing = knapsack.Improved(knapsack.Leanest());
  EXPECT_THAT(packing[0], ElementsAre(3, 0, 3, 4));
}

TEST(Knapsack, LeavesOnTheDeviceOnlyWhatTheHostCannotTake) {
  const Knapsack knapsack{{Blocks(10, 4, 8, 1)}, 0, 7};
  const Demand leanest = knapsack.DemandOf(knapsack.Leanest());
  EXPECT_EQ(leanest.host_bytes, 7);
  EXPECT_EQ(leanest.bytes, 3);
  EXPECT_FALSE(knapsack.Holds(leanest));
}

TEST(Knapsack, CountsOnlyTheLargestTemporaries) {
  const Knapsack knapsack{{{8, {{1, 0, 1, 2}, {0, 0, 2, 5}}}}, 5};
  EXPECT_THAT(knapsack.Improved(knapsack.Leanest())[0], ElementsAre(0, 8));
  const Knapsack smaller{knapsack.groups, 4};
  EXPECT_THAT(smaller.Improved(smaller.Leanest())[0], ElementsAre(8, 0));
}

TEST(Knapsack, ComesNearTheOptimumWhichItsPricesBound) {
  std::mt19937_64 engine(1);
  const auto between = [&](double low, double high) {
    return low + (high - low) * static_cast<double>(engine() % 1000) / 1000;
  };
  constexpr int kCases = 40;
  constexpr double kRest = 10;  // The seconds of a step that no choice changes.
  double excess = 0, gap = 0;
  for (int i = 0; i < kCases; ++i) {
    const Knapsack knapsack{{Blocks(8, between(1e9, 2e9), between(0.1, 0.4), between(0.01, 0.2)),
                             Blocks(8, between(2e9, 4e9), between(0.1, 0.4), between(0.01, 0.6))},
                            between(7e9, 15e9),
                            between(7e9, 15e9)};
    const Demand found = knapsack.DemandOf(knapsack.Improved(knapsack.Leanest()));
    ASSERT_TRUE(knapsack.Holds(found)) << i;
    const double optimum = BestOfAll(knapsack);
    const auto [device, host] = knapsack.BestPrices();
    double bound = -device * knapsack.limit - host * knapsack.host_limit;
    for (const auto& [items, options] : knapsack.groups) {
      double least = kInfeasible;
      for (const Demand& option : options)
        least = std::min(least, option.seconds + device * option.bytes + host * option.host_bytes);
      bound += items * least;
    }
    excess += (found.seconds - optimum) / (kRest + optimum) / kCases;
    gap += (optimum - bound) / (kRest + optimum) / kCases;
  }
  EXPECT_LE(excess, 0.02);
  EXPECT_LE(gap, 0.02);
}

}  // namespace
}  // namespace partita
