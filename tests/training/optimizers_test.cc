// What every optimizer of the registry must do.

#include <cmath>
#include <ranges>

#include "ops_info/step/optimizers/optimizer_info.h"
#include "runtime/comm/local_world.h"
#include "tests/io/scratch.h"
#include "tests/support/arrays.h"
#include "tests/training/random_model.h"
#include "tests/training/scenario.h"

namespace partita {
namespace {

// A tall matrix, a wide one and a head.
void BuildThreeLayers(GraphBuilder& b) {
  const Value x = Unary("Tanh", Dense(FloatInput(b, {12, 7}), "a", 5));
  b.Output(Dense(Unary("Tanh", Dense(x, "b", 6)), "c", 3));
}

// The distance between two updates, over the size of the expected one.
double ErrorOfFall(const Outcome& actual, const Outcome& expected, const std::string& name) {
  const std::vector<double> got = actual.Fall(name).ToDoubles();
  const std::vector<double> right = expected.Fall(name).ToDoubles();
  double distance = 0, size = 0;
  for (size_t i = 0; i < got.size(); ++i) {
    distance += std::pow(got[i] - right[i], 2);
    size += right[i] * right[i];
  }
  return std::sqrt(distance / size);
}

class EveryOptimizer : public testing::TestWithParam<std::string> {
 protected:
  static Scenario With(const std::function<void(GraphBuilder&)>& build,
                       LossKind loss = LossKind::kCrossEntropy) {
    Scenario scenario(build, loss);
    JobOptions& job = scenario.run.job;
    job.optimizer = OptimizersByName().at(GetParam());
    if (InfoOf(job.optimizer).DefaultMomentum()) job.momentum = 0.8;
    // A tiny epsilon would turn the rounding of a gradient of 0 into a whole step.
    scenario.hyperparameters = {.learning_rate = {0.05}, .weight_decay = 0.1, .epsilon = 1e-3};
    scenario.steps = 3;
    return scenario;
  }
};

TEST_P(EveryOptimizer, LowersTheLoss) {
  Scenario scenario = With(BuildThreeLayers);
  scenario.data = {{"x", RandomArray({DType::kFloat32, {12, 7}}, 1)},
                   {"labels", RandomArray({DType::kInt64, {12}}, 2, 0, 2)}};
  scenario.hyperparameters.weight_decay = 0;
  scenario.steps = 150;
  const Outcome outcome = TrainAlone(scenario);
  EXPECT_LT(outcome.step(149).loss, 0.7 * outcome.step(0).loss);
}

TEST_P(EveryOptimizer, LearnsUnderRandomPlansWhatOneDeviceDoes) {
  for (int seed = 0; seed < 20; ++seed) {
    SCOPED_TRACE(fmt::format("seed {}", seed));
    Scenario scenario = With([seed](GraphBuilder& b) { BuildRandomModel(b, 5000 + seed); });
    scenario.run.job.clip = 0.1 * (seed % 3);
    const Outcome alone = TrainAlone(scenario);
    for (const int ranks : {4, 2 + seed % 7}) {
      scenario.run.planning.search = RandomSearchOptions(ranks, 100 * seed + ranks + 1);
      scenario.run.planning.cluster = seed % 2 == 0 ? "cpu" : "h100";
      EXPECT_TRUE(Agree(TrainOn(scenario, ranks), alone, 1e-9)) << ranks << " ranks";
    }
  }
}

TEST_P(EveryOptimizer, FollowsFloat64InEveryPrecisionFusedOrNotAndAtEveryZeroLevel) {
  Scenario scenario = With(BuildThreeLayers);
  scenario.run.job.clip = 0.2;
  const Outcome exact = TrainAlone(scenario);
  for (const auto& [precision, tolerance] :
       {std::pair{DType::kFloat32, 1e-4}, {DType::kFloat16, 2e-2}, {DType::kBFloat16, 0.15}}) {
    for (int zero = 0; zero <= 3; ++zero) {
      scenario.run.job.precision = precision;
      scenario.run.job.fuse = zero != 2;
      scenario.run.planning.search.strategy = ParseStrategy(fmt::format("grid:dp=3,zero={}", zero));
      const Outcome outcome = TrainOn(scenario, 3);
      for (const std::string& name : exact.weights | std::views::keys) {
        SCOPED_TRACE(fmt::format("{} in {} at level {}", name, NameOfPrecision(precision), zero));
        EXPECT_LT(ErrorOfFall(outcome, exact, name), tolerance);
        if (zero < 3) {
          EXPECT_TRUE(CopiesAreIdentical(outcome, name, 3));
        }
      }
    }
  }
}

TEST_P(EveryOptimizer, KeepsTheCopiesOfTwoStagesIdentical) {
  Scenario scenario = With([](GraphBuilder& b) {
    const Value shared = b.Parameter("shared", {6, 6});
    const Value x = Unary("Tanh", MatMul(FloatInput(b, {8, 6}), shared));
    const GraphBuilder::Scope scope(b, "late");
    b.Output(Dense(Unary("Tanh", MatMul(x, shared)), "head", 3));
  });
  for (const DType precision : {DType::kFloat32, DType::kBFloat16}) {
    scenario.run.job.precision = precision;
    const Outcome outcome =
        TrainOn(scenario, {.meshes = {Mesh(), LineOf(3)}, .chunk_starts = {"late/*"}});
    EXPECT_TRUE(CopiesAreIdentical(outcome, "shared", 4));
  }
}

TEST_P(EveryOptimizer, DecaysAllButWhatIsSpared) {
  Scenario scenario = With(
      [](GraphBuilder& b) {
        b.Output(Dense(Dense(Dense(FloatInput(b, {2, 2}), "a", 2), "b", 2), "c", 2) * 0);
      },
      LossKind::kMse);
  scenario.run.job.no_decay = {"b.*"};
  const Outcome outcome = TrainOn(scenario, {{LineOf(2)}});
  for (const auto& [name, before] : outcome.initial_weights) {
    const double ratio = outcome.weights.at(name).ToDoubles()[0] / before.ToDoubles()[0];
    EXPECT_TRUE(name.starts_with("b.") ? ratio == 1 : ratio < 1) << name << " " << ratio;
  }
}

// In float16 such a step is taken again at a lower scale.
TEST_P(EveryOptimizer, AStepThatIsNotFiniteLeavesTheWeightsAndTheState) {
  Scenario scenario = With(BuildThreeLayers);
  scenario.run.planning.search.strategy = ParseStrategy("fsdp");
  const auto train = [&](bool fails) {
    Arrays weights;
    RunLocalWorld(2, [&](World& world) {
      const Ranks ranks(world);
      Session session(ranks, scenario.run, {});
      Trainer trainer(session, scenario.hyperparameters, 2);
      const Arrays batch = {{"x", RandomArray({DType::kFloat32, {12, 7}}, 1)},
                            {"labels", RandomArray({DType::kInt64, {12}}, 2, 0, 2)}};
      trainer.Step(batch);
      if (fails) {
        Arrays bad = batch;
        bad["x"] = Filled({12, 7}, NAN);
        EXPECT_THROW(trainer.Step(bad), NotFiniteError);
      }
      trainer.Step(batch);
      for (const std::string& name : session.ParameterNames()) {
        if (const std::optional<Array> whole = session.Parameter(name)) weights[name] = *whole;
      }
    });
    return weights;
  };
  for (const DType precision : {DType::kFloat32, DType::kFloat16}) {
    scenario.run.job.precision = precision;
    const Arrays expected = train(false);
    for (const auto& [name, values] : train(true))
      EXPECT_TRUE(ArraysNear(values, expected.at(name), 0)) << name;
  }
}

TEST_P(EveryOptimizer, TakesAnOverflowingFloat16StepAgain) {
  Scenario scenario = With(BuildThreeLayers, LossKind::kMse);
  scenario.data = {{"x", RandomArray({DType::kFloat32, {12, 7}}, 1)},
                   {"labels", RandomArray({DType::kFloat32, {12, 3}}, 2, -100, 100)}};
  scenario.run.job.clip = 1;
  const Outcome exact = TrainAlone(scenario);
  scenario.run.job.precision = DType::kFloat16;
  const Outcome outcome = TrainOn(scenario, {{LineOf(2)}});
  EXPECT_GT(outcome.step().retries, 0);
  for (const std::string& name : exact.weights | std::views::keys)
    EXPECT_LT(ErrorOfFall(outcome, exact, name), 2e-2) << name;
}

TEST_P(EveryOptimizer, TakesMomentumOrRefusesIt) {
  Scenario scenario = With(BuildThreeLayers);
  scenario.run.job.momentum = 0.5;
  if (!InfoOf(scenario.run.job.optimizer).DefaultMomentum()) {
    EXPECT_THAT([&] { LoadJob(scenario.run.job); }, IsRefusedWith(GetParam() + " takes no"));
    return;
  }
  const Outcome with = TrainAlone(scenario);
  scenario.run.job.momentum = 0;
  EXPECT_GT(ErrorOfFall(TrainAlone(scenario), with, "a.weight"), 0.05);
}

std::vector<std::string> RegisteredNames() {
  std::vector<std::string> names;
  for (const auto& [name, kind] : OptimizersByName()) names.push_back(name);
  return names;
}

INSTANTIATE_TEST_SUITE_P(Registry, EveryOptimizer, testing::ValuesIn(RegisteredNames()),
                         [](const auto& test) { return test.param; });

}  // namespace
}  // namespace partita
