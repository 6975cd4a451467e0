#include <array>
#include <utility>

#include "tests/training/exchange_checks.h"
#include "tests/training/random_model.h"
#include "tests/training/slice_checks.h"

namespace partita {
namespace {

// No count of ranks divides the first.
constexpr std::array<int64_t, 2> kSequences = {23, 24};
constexpr std::array kPolicies = {RecomputePolicy::kNone, RecomputePolicy::kBlocks};

TEST(Slices, TensorTrafficUnderProductsLearnsWhatOneDeviceDoes) {
  for (const int64_t sequence : kSequences) {
    Scenario scenario = DecoderScenario(sequence, DType::kFloat64);
    const Outcome alone = TrainAlone(scenario);
    for (const RecomputePolicy recompute : kPolicies) {
      for (const auto& [ranks, grid] : {std::pair(2, "tp=2"),
                                        {3, "tp=3,sp=1"},
                                        {4, "dp=2,tp=2,sp=1,zero=3"},
                                        {4, "cp=2,tp=2,sp=1,zero=1"}}) {
        scenario.run.planning.search = {.microbatches = 1 + ranks % 2, .recompute = recompute};
        const std::string strategy = fmt::format("grid:{},tp-overlap=1", grid);
        EXPECT_TRUE(Agree(TrainInSlices(scenario, ranks, strategy, 1), alone))
            << strategy << " at " << sequence;
      }
    }
  }
}

TEST(Slices, BlocksInSlicesLearnWhatWholeOnesDo) {
  Scenario scenario = DecoderScenario(23, DType::kFloat64);
  scenario.keep_outputs = true;
  const Outcome alone = TrainAlone(scenario);
  for (const RecomputePolicy recompute : kPolicies) {
    for (const auto& [ranks, strategy] :
         {std::pair(1, "data"), {2, "fsdp"}, {3, "grid:cp=3"}, {4, "grid:cp=2,tp=2,sp=1"}}) {
      scenario.run.planning.search = {.microbatches = 1 + ranks % 2, .recompute = recompute};
      EXPECT_TRUE(Agree(TrainInSlices(scenario, ranks, strategy, 4), alone)) << strategy;
    }
  }
}

TEST(Slices, WeightGradientsMayBePutOffOnTheFusedKernels) {
  Scenario scenario = DecoderScenario(23, DType::kFloat32);
  const Outcome alone = TrainAlone(scenario);
  scenario.run.planning.search = {.microbatches = 3, .schedule = ScheduleKind::kZeroBubble};
  EXPECT_TRUE(
      Agree(TrainInSlices(scenario, 4, "grid:pp=2,tp=2,sp=1,tp-overlap=1", 1), alone, 2e-5));
  EXPECT_TRUE(Agree(TrainInSlices(scenario, 2, "grid:pp=2", 3), alone, 2e-5));
}

TEST(Slices, ExpertsThatKeepTheirTokensRunInSlices) {
  for (int seed = 0; seed < 4; ++seed) {
    Scenario scenario = RoutedScenario(seed, DType::kFloat32);
    const Outcome alone = TrainAlone(scenario);
    scenario.run.planning.search.recompute = kPolicies[seed % 2];
    EXPECT_TRUE(Agree(TrainInSlices(scenario, 1, "data", 2), alone, 2e-5)) << "seed " << seed;
  }
}

// The usual random models have too few tokens for a rank to cut its part of them.
TEST(Slices, RandomPlansOfLongerRowsLearnWhatOneDeviceDoes) {
  for (const int64_t sequence : kSequences) {
    Scenario scenario = DecoderScenario(sequence, DType::kFloat64);
    const Outcome alone = TrainAlone(scenario);
    scenario.run.planning.cluster = "h100";
    for (int seed = 0; seed < 20; ++seed) {
      const int ranks = 2 + seed % 5;
      SearchOptions& search = scenario.run.planning.search;
      search = RandomSearchOptions(ranks, 100 * sequence + seed);
      search.microbatches = std::min(*search.microbatches, 4);
      EXPECT_TRUE(Agree(TrainOn(scenario, ranks), alone)) << "seed " << seed << " at " << sequence;
    }
  }
}

// The slices have the terms 256, 1, 1 and 1. In bfloat16, their sum would lose each 1.
TEST(Slices, WeightGradientsAddUpInFloat32) {
  Scenario scenario(
      [](GraphBuilder& b) {
        const Value x = Unary("Abs", FloatInput(b, {2, 4, 1}));
        b.Output(SumOfAll(MatMul(x, b.Parameter("w", {1, 4}))));
      },
      LossKind::kModel, {{"w", Filled({1, 4}, 0)}});
  scenario.run.job.precision = DType::kBFloat16;
  scenario.data = {
      {"x", Array::FromDoubles({2, 4, 1}, {256, 1, 1, 1, 0, 0, 0, 0}, DType::kFloat32)}};
  for (const int microbatches : {1, 2}) {
    scenario.run.planning.search.microbatches = microbatches;
    EXPECT_TRUE(AllNear(TrainInSlices(scenario, 1, "data", 4).Fall("w"), 259, 0)) << microbatches;
  }
}

}  // namespace
}  // namespace partita
