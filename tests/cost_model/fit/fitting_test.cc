#include <gtest/gtest.h>

#include <cmath>

#include "benchmarks/fit/table.h"
#include "cost_model/fit/least_squares.h"
#include "tests/support/refusal.h"

namespace partita {
namespace {

TEST(LeastSquares, RecoversTheLatencyAndRateOfALink) {
  const Residuals residuals = [](const std::vector<double>& logs) {
    std::vector<double> errors;
    for (const double size : {0.1, 1.0, 10.0, 100.0}) {
      errors.push_back(std::log((std::exp(logs[0]) + size / std::exp(logs[1])) / (3 + size / 5)));
    }
    return errors;
  };
  const std::vector<double> logs = LeastSquares(residuals, {0, 0});
  EXPECT_NEAR(std::exp(logs[0]), 3, 1e-6);
  EXPECT_NEAR(std::exp(logs[1]), 5, 1e-6);
}

TEST(Table, ReadsQuotedCellsAndNamesWhatIsWrong) {
  const std::vector<Row> rows = ParseTable("gpus,note,time\r\n8,\"a, b\",\r\n", "t.csv");
  ASSERT_EQ(rows.size(), 1);
  EXPECT_EQ(rows[0].Count("gpus"), 8);
  EXPECT_EQ(rows[0].Text("note"), "a, b");
  EXPECT_REFUSED(rows[0].Positive("time"), "t.csv, line 2: time is ''");
  EXPECT_REFUSED(rows[0].Text("nodes"), "no column 'nodes'");
  EXPECT_REFUSED(ParseTable("a,b\n1\n", "t.csv"), "1 cells for 2 columns");
  EXPECT_REFUSED(ParseTable("a,b\n", "t.csv"), "no rows");
}

}  // namespace
}  // namespace partita
