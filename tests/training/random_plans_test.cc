#include "tests/training/random_model.h"
#include "tests/training/scenario.h"

namespace partita {
namespace {

void CheckSeeds(int first, int count, DType precision, double tolerance) {
  for (int seed = first; seed < first + count; ++seed) {
    SCOPED_TRACE(fmt::format("seed {}", seed));
    Scenario scenario([seed](GraphBuilder& builder) { BuildRandomModel(builder, seed); });
    scenario.run.job.precision = precision;
    scenario.run.job.momentum = 0.5 * (seed % 2);
    scenario.run.job.clip = seed % 3;
    scenario.hyperparameters.learning_rate.peak = 0.3;
    scenario.steps = 2;
    const Outcome alone = TrainAlone(scenario);
    for (const int ranks : {2 + seed % 2, 4 + seed % 5}) {
      scenario.run.planning.search = RandomSearchOptions(ranks, 100 * seed + ranks);
      // Only on GPU clusters does traffic overlap compute.
      scenario.run.planning.cluster = seed / 5 % 3 == 0 ? "cpu" : "h100";
      EXPECT_NO_THROW(EXPECT_TRUE(Agree(TrainOn(scenario, ranks), alone, tolerance))
                      << ranks << " ranks");
    }
  }
}

TEST(RandomPlans, LearnWhatOneDeviceDoes) { CheckSeeds(0, 45, DType::kFloat64, 1e-10); }

TEST(RandomPlans, LearnWhatOneDeviceDoesOnTheFastKernels) {
  CheckSeeds(1000, 10, DType::kFloat32, 2e-5);
}

TEST(RandomPlans, LearnWhatOneDeviceDoesInMixedPrecision) {
  CheckSeeds(2000, 5, DType::kBFloat16, 3e-2);
}

}  // namespace
}  // namespace partita
