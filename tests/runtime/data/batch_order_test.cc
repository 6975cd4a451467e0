#include "runtime/data/batch_order.h"

#include <map>
#include <set>

#include "tests/io/scratch.h"

namespace partita {
namespace {

using testing::ElementsAre;

std::vector<int64_t> RowsOfEpoch(const BatchOrder& order, int64_t epoch) {
  std::vector<int64_t> rows;
  for (int64_t step = order.StepsFor(epoch); step < order.StepsFor(epoch + 1); ++step) {
    for (const int64_t row : order.RowsOfStep(step)) {
      rows.push_back(row);
    }
  }
  return rows;
}

TEST(BatchOrder, WithoutShufflingGoesRoundByWholeEpochs) {
  const BatchOrder order(7, 3, 5, false);
  EXPECT_EQ(order.leftover_rows(), 1);
  EXPECT_THAT(order.RowsOfStep(0), ElementsAre(0, 1, 2));
  EXPECT_THAT(order.RowsOfStep(1), ElementsAre(3, 4, 5));
  EXPECT_THAT(order.RowsOfStep(2), ElementsAre(0, 1, 2));
}

TEST(BatchOrder, AnEpochIsAPermutation) {
  for (const int64_t rows : {1, 2, 3, 17, 64, 65, 1000, 4097}) {
    const std::vector<int64_t> epoch = RowsOfEpoch(BatchOrder(rows, 1, 9, true), 3);
    const std::set<int64_t> distinct(epoch.begin(), epoch.end());
    EXPECT_EQ(distinct.size(), rows);
    EXPECT_EQ(*distinct.begin(), 0);
    EXPECT_EQ(*distinct.rbegin(), rows - 1);
  }
}

TEST(BatchOrder, DependsOnSeedAndEpoch) {
  const BatchOrder order(17, 8, 1, true);
  EXPECT_EQ(RowsOfEpoch(order, 0).size(), 16);
  EXPECT_EQ(RowsOfEpoch(order, 1), RowsOfEpoch(BatchOrder(17, 8, 1, true), 1));
  EXPECT_NE(RowsOfEpoch(order, 0), RowsOfEpoch(order, 1));
  EXPECT_NE(RowsOfEpoch(order, 0), RowsOfEpoch(BatchOrder(17, 8, 2, true), 0));
}

TEST(BatchOrder, EveryPairOfRowsIsAsLikelyToComeFirst) {
  const BatchOrder order(5, 5, 0, true);
  std::map<std::pair<int64_t, int64_t>, int> counts;
  for (int64_t epoch = 0; epoch < 8000; ++epoch) {
    const std::vector<int64_t> rows = order.RowsOfStep(epoch);
    ++counts[{rows[0], rows[1]}];
  }
  ASSERT_EQ(counts.size(), 20);
  for (const auto& [pair, count] : counts) EXPECT_NEAR(count, 400, 80);  // Four deviations.
}

TEST(BatchOrder, ShufflesMoreRowsThanMemoryHolds) {
  constexpr int64_t kRows = 3'000'000'000'000;
  double mean = 0;
  for (const int64_t row : BatchOrder(kRows, 1000, 0, true).RowsOfStep(7)) mean += row / 1000.0;
  EXPECT_NEAR(mean / kRows, 0.5, 0.04);
}

TEST(BatchOrder, AnotherBatchSizeNeitherRepeatsNorMissesRows) {
  const BatchOrder before(24, 3, 1, true);
  // Half of the second epoch goes in four batches, and the rest in two.
  const BatchOrder after(24, 6, 1, true, PlaceAtStep(12, {}, 24, 3));
  ASSERT_EQ(after.StepsFor(2), 14);
  EXPECT_EQ(after.StepsFor(3), 18);
  std::set<int64_t> seen;
  for (int step = 8; step < 14; ++step) {
    for (const int64_t row : (step < 12 ? before : after).RowsOfStep(step)) seen.insert(row);
  }
  EXPECT_EQ(seen.size(), 24);
}

TEST(BatchOrder, RefusesTooFewRows) {
  EXPECT_THAT([] { BatchOrder(7, 8, 0, true); }, IsRefusedWith("7 rows", "batch of 8"));
}

}  // namespace
}  // namespace partita
