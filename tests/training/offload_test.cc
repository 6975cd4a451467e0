// The host only stores, so a plan gives the same bits with it as without it.
#include <gmock/gmock.h>

#include <algorithm>

#include "tests/training/exchange_checks.h"
#include "tests/training/random_model.h"
#include "tests/training/scenario.h"
#include "tests/training/slice_checks.h"

namespace partita {
namespace {

constexpr Offload kBoth{.optimizer = true, .activations = true};

// Of the buffers on the host, over all ranks.
int CountOnHost(const Outcome& outcome, MemoryKind kind) {
  int count = 0;
  for (const Outcome::Rank& rank : outcome.ranks) {
    count += std::ranges::count_if(rank.program.buffers, [kind](const Buffer& buffer) {
      return buffer.space == MemorySpace::kHost && buffer.kind == kind;
    });
  }
  return count;
}

Outcome TrainWith(Offload offload, Scenario scenario, int ranks) {
  scenario.run.planning.search.offload = offload;
  return TrainOn(scenario, ranks);
}

TEST(Offloading, ChangesNoBitUnderRandomPlans) {
  constexpr std::array kPrecisions = {DType::kFloat32, DType::kBFloat16, DType::kFloat64,
                                      DType::kFloat16};
  int activations = 0, states = 0;
  for (int seed = 0; seed < 36; ++seed) {
    SCOPED_TRACE(fmt::format("seed {}", seed));
    Scenario scenario([seed](GraphBuilder& builder) { BuildRandomModel(builder, 9000 + seed); });
    scenario.run.job.precision = kPrecisions[seed % kPrecisions.size()];
    scenario.run.job.optimizer = static_cast<OptimizerKind>(seed % OptimizersByName().size());
    if (scenario.run.job.optimizer == OptimizerKind::kSgd) scenario.run.job.momentum = 0.5;
    scenario.run.job.clip = seed / 4 % 2;
    scenario.run.job.fuse = seed % 7 != 0;
    scenario.hyperparameters = {.learning_rate = {0.05}};
    scenario.steps = 3;
    const int ranks = 1 + seed % 5;
    scenario.run.planning.search = RandomSearchOptions(ranks, seed);
    scenario.run.planning.cluster = seed / 5 % 3 == 0 ? "cpu" : "h100";
    const Outcome offloaded = TrainWith(kBoth, scenario, ranks);
    EXPECT_TRUE(Agree(offloaded, TrainWith({}, scenario, ranks), 0));
    activations += CountOnHost(offloaded, MemoryKind::kActivations) > 0;
    states += CountOnHost(offloaded, MemoryKind::kOptimizer) > 0;
  }
  EXPECT_GT(activations, 20);
  EXPECT_GT(states, 30);
}

TEST(Offloading, ChangesNoBitWhereTokensTravelInRounds) {
  int activations = 0, most_rounds = 0;
  for (int seed = 0; seed < 12; ++seed) {
    SCOPED_TRACE(fmt::format("seed {}", seed));
    Scenario scenario = RoutedScenario(seed, seed % 2 == 0 ? DType::kFloat32 : DType::kBFloat16);
    scenario.run.job.optimizer = seed % 3 == 0 ? OptimizerKind::kMuon : OptimizerKind::kAdamW;
    scenario.hyperparameters = {.learning_rate = {0.05}};
    const int ranks = 2 + seed % 3;
    const Outcome offloaded = TrainUnderRandomExchanges(scenario, ranks, seed, kBoth);
    EXPECT_TRUE(Agree(offloaded, TrainUnderRandomExchanges(scenario, ranks, seed), 0));
    activations += CountOnHost(offloaded, MemoryKind::kActivations) > 0;
    most_rounds = std::max(most_rounds, offloaded.step().routing->rounds);
  }
  EXPECT_GT(activations, 8);
  EXPECT_GT(most_rounds, 1);
}

TEST(Offloading, ChangesNoBitInSlicesOfSplitSequencesOrInFp8) {
  int round = 0;
  for (const auto& [ranks, grid] : {std::pair(3, "cp=3,zero=3"),
                                    {4, "ulysses=2,pp=2"},
                                    {4, "cp=2,tp=2,sp=1,tp-overlap=1,zero=1"}}) {
    for (const RecomputePolicy recompute : {RecomputePolicy::kNone, RecomputePolicy::kBlocks}) {
      for (const bool fp8 : {false, true}) {
        SCOPED_TRACE(fmt::format("{}, round {}", grid, ++round));
        Scenario scenario([](GraphBuilder& b) { BuildDecoder(b, 23, 32, 64); });
        scenario.hyperparameters.learning_rate.peak = 0.01;
        scenario.steps = 2;
        scenario.run.job.precision = DType::kBFloat16;
        scenario.run.job.fp8 = fp8;
        SearchOptions& search = scenario.run.planning.search;
        search = {.microbatches = 1 + round % 3, .recompute = recompute};
        const std::string strategy = fmt::format("grid:{}", grid);
        const Outcome kept = TrainInSlices(scenario, ranks, strategy, 2);
        search.offload = kBoth;
        const Outcome offloaded = TrainInSlices(scenario, ranks, strategy, 2);
        EXPECT_TRUE(Agree(offloaded, kept, 0));
        EXPECT_GT(CountOnHost(offloaded, MemoryKind::kActivations), 0);
        EXPECT_THAT(offloaded.job.warnings,
                    testing::IsEmpty());  // Such as that no layer suits FP8.
      }
    }
  }
}

// Its weights are cut into many pieces, of which the last are short. In float16 the first step
// overflows, and must leave all of them as they were.
TEST(Offloading, UpdatesALargeParameterInPiecesUnderEveryZeroLevel) {
  Scenario scenario(
      [](GraphBuilder& b) {
        const Value hidden = Unary("Tanh", Dense(FloatInput(b, {4, 37}), "a", 101));
        b.Output(Dense(hidden, "b", 7));
      },
      LossKind::kMse);
  scenario.run.job.optimizer = OptimizerKind::kAdamW;
  scenario.hyperparameters = {.learning_rate = {0.01}};
  scenario.steps = 3;
  scenario.run.planning.cluster = "h100";
  for (const DType precision : {DType::kFloat32, DType::kBFloat16, DType::kFloat16}) {
    for (const int zero : {0, 1, 2, 3}) {
      SCOPED_TRACE(fmt::format("{}, level {}", NameOfPrecision(precision), zero));
      scenario.run.job.precision = precision;
      scenario.run.planning.search = {
          .strategy = ParseStrategy(fmt::format("grid:dp=2,zero={}", zero)),
          .microbatches = 1 + zero / 2};
      const Outcome offloaded = TrainWith({.optimizer = true}, scenario, 2);
      const Outcome kept = TrainWith({}, scenario, 2);
      EXPECT_TRUE(Agree(offloaded, kept, 0));
      EXPECT_EQ(offloaded.step().retries > 0, precision == DType::kFloat16);
      EXPECT_GT(offloaded.ranks[0].program.host_bytes, 0);
      EXPECT_EQ(kept.ranks[0].program.host_bytes, 0);
    }
  }
}

}  // namespace
}  // namespace partita
