#include <algorithm>
#include <set>

#include "tests/support/refusal.h"
#include "tests/training/scenario.h"

namespace partita {
namespace {

TEST(Pipeline, AWeightTiedAcrossStagesStaysIdentical) {
  Scenario scenario([](GraphBuilder& b) {
    const Value table = b.Parameter("table", {11, 6});
    const Value x = Gather(table, b.Input("ids", DType::kInt64, {8, 3}), 0);
    b.Output(Einsum("bsd,vd->bsv", {Dense(Unary("Tanh", Dense(x, "a", 6)), "b", 6), table}));
  });
  scenario.run.job.precision = DType::kFloat32;
  scenario.run.job.optimizer = JobOptions::Optimizer::kAdamW;
  scenario.hyperparameters.learning_rate.peak = 0.01;
  scenario.steps = 20;
  const Outcome outcome = TrainOn(
      scenario, {.meshes = {LineOf(2), LineOf(2)}, .chunk_starts = {"b/*"}, .microbatches = 2});
  EXPECT_TRUE(CopiesAreIdentical(outcome, "table", 4));
  EXPECT_TRUE(Agree(outcome, TrainAlone(scenario), 1e-5));
}

TEST(Pipeline, ClippingScalesAllStagesByOneNorm) {
  Scenario scenario(
      [](GraphBuilder& b) {
        const Value first = SumOfAll(FloatInput(b, {9}) * b.Parameter("first", {9}));
        const GraphBuilder::Scope scope(b, "late");
        b.Output(first + b.Parameter("second", {}) * 4);
      },
      LossKind::kModel);
  scenario.data = {{"x", Filled({9}, 1)}};
  scenario.run.job.clip = 1;
  const Outcome outcome =
      TrainOn(scenario, {.meshes = {Mesh(), Mesh()}, .chunk_starts = {"late/*"}});
  // PyTorch adds 1e-6 to the norm.
  EXPECT_TRUE(AllNear(outcome.Fall("first"), 0.2, 1e-6));
  EXPECT_TRUE(AllNear(outcome.Fall("second"), 0.2 * 4, 1e-6));
}

TEST(Pipeline, TheLossIsOverAllMicrobatchesLabels) {
  ExpectLossOverSixteenLabels({.microbatches = 4});
  ExpectLossOverSixteenLabels(
      {.meshes = {Mesh(), Mesh()}, .chunk_starts = {"a/Add"}, .microbatches = 4});
}

Scenario SevenLayersThatAddOne() {
  Scenario scenario(
      [](GraphBuilder& b) {
        Value x = FloatInput(b, {4, 3});
        const Value one = b.Parameter("one", {3});
        for (int layer = 0; layer < 7; ++layer) {
          const GraphBuilder::Scope scope(b, fmt::format("layer{}", layer));
          x = x + one;
        }
        b.Output(x);
      },
      LossKind::kMse, {{"one", Filled({3}, 1)}});
  scenario.data = {{"x", Filled({4, 3}, 0.5)}, {"labels", Filled({4, 3}, 0)}};
  scenario.keep_outputs = true;
  return scenario;
}

TEST(Pipeline, EveryLayerRunsOnceHoweverTheStagesDivideThem) {
  Scenario scenario = SevenLayersThatAddOne();
  for (const int stages : {2, 3, 4}) {
    scenario.run.planning.search = {.stages = stages, .microbatches = 2};
    EXPECT_TRUE(AllNear(TrainOn(scenario, stages).outputs[0][0], 7.5)) << stages;
  }
}

TEST(Pipeline, APlanThatOmitsALayerIsRefused) {
  const Job job = LoadJob(SevenLayersThatAddOne().run.job);
  std::string text =
      PlanText(job, Place(job.step, {.meshes = {Mesh(), Mesh()}, .chunk_starts = {"layer4/*"}}));
  const size_t begin = text.rfind("operators", text.find("layer3/Add"));
  text.erase(begin, text.find('}', begin) + 1 - begin);
  EXPECT_REFUSED(ReadPlanText(job, text, "edited", 2), "omits the operator 'layer3/Add'");
}

TEST(Pipeline, SkipsMasksAndLongMessagesArriveUnderEverySchedule) {
  constexpr int64_t kLength = 17000;  // A row of float64 is over 1 MB.
  const Scenario scenario(
      [](GraphBuilder& b) {
        const Value x = FloatInput(b, {5, 1, 8});
        const Value mask = Cast(Binary("Less", x, ScalarLike(x, 0.5)), DType::kInt64);
        const Value first = Dense(x, "a", 8);
        const Value skip = first * b.Parameter("long", {kLength, 1});
        const Value last = Dense(Dense(Dense(first, "b", 8), "c", 8), "d", 8);
        const Value masked = last * Cast(mask, DType::kFloat32);
        b.Output(masked + ReduceMean(skip * skip, {1}, /*keep_dims=*/true));
      },
      LossKind::kMse);
  const Outcome alone = TrainAlone(scenario);
  for (const ScheduleKind schedule :
       {ScheduleKind::kGPipe, ScheduleKind::k1F1B, ScheduleKind::kZeroBubble}) {
    for (const int microbatches : {1, 3, 4, 5}) {
      const Placement placement{
          std::vector<Mesh>(4), {}, {"b/*", "c/*", "d/*"}, microbatches, schedule};
      EXPECT_TRUE(Agree(TrainOn(scenario, placement), alone))
          << NameOf(schedule) << " with " << microbatches;
    }
  }
}

int KernelsOf(const Program& program, const std::string& op) {
  int count = 0;
  for (const Segment& segment : program.segments) {
    for (const Step& step : segment.steps) {
      const auto* kernel = std::get_if<KernelStep>(&step.action);
      count += kernel != nullptr && kernel->call->op == op;
    }
  }
  return count;
}

TEST(Recomputation, RepeatsTheMaskButNotTheUpdateOfRunningStatistics) {
  Scenario scenario(
      [](GraphBuilder& b) {
        const Value x = FloatInput(b, {4, 16}) * b.Parameter("gain", {16});
        const Value running = b.Parameter("running", {16}, /*trainable=*/false);
        const BatchStatistics statistics = StatisticsOfBatch(x);
        b.Update(running, running * 0.9 + statistics.mean * 0.1);
        const Value y = BatchNorm(x, b.Parameter("scale", {16}), b.Parameter("bias", {16}),
                                  statistics, 1e-5, true);
        b.Output(Dense(Dropout(y, 0.5, 0), "a", 2));
      },
      LossKind::kMse, {{"running", Filled({16}, 0)}, {"gain", Filled({16}, 1)}});
  std::vector<double> x(64, 10);
  std::fill_n(x.begin(), 32, 0);
  scenario.data = {{"x", Array::FromDoubles({4, 16}, x)}, {"labels", Counting({4, 2})}};
  const Outcome alone = TrainAlone(scenario);
  for (const Recompute recompute : {Recompute::kNeeded, Recompute::kWhole}) {
    const Outcome outcome = TrainOn(scenario, {.meshes = {LineOf(2)}, .recompute = recompute});
    for (const std::string op : {"BatchNorm", "Dropout"})
      EXPECT_GT(KernelsOf(outcome.ranks[0].program, op), KernelsOf(alone.ranks[0].program, op));
    EXPECT_TRUE(AllNear(outcome.weights.at("running"), 0.5, 1e-7));
    EXPECT_TRUE(Agree(outcome, alone));
  }
}

TEST(Microbatches, AddUpInFloat32) {
  Scenario scenario(
      [](GraphBuilder& b) { b.Output(MatMul(FloatInput(b, {512, 1}), b.Parameter("w", {1, 1}))); },
      LossKind::kMse, {{"w", Filled({1, 1}, 0.5)}});
  scenario.data = {{"x", Filled({512, 1}, 1)}, {"labels", Filled({512, 1}, 0)}};
  scenario.run.job.precision = DType::kBFloat16;
  EXPECT_TRUE(AllNear(TrainOn(scenario, Placement{.microbatches = 512}).Fall("w"), 1));
}

TEST(Microbatches, SplitABatchThatIsBakedIntoAReshape) {
  const Scenario scenario([](GraphBuilder& b) {
    b.Output(Reshape(Dense(Reshape(FloatInput(b, {8, 3, 4}), {24, 4}), "a", 5), {8, 15}));
  });
  EXPECT_TRUE(Agree(TrainOn(scenario, Placement{.microbatches = 4}), TrainAlone(scenario)));
}

std::set<std::string> ArgumentsOn(const Outcome& outcome, int rank) {
  std::set<std::string> names;
  for (const auto& [name, shard] : outcome.ranks[rank].held) names.insert(name);
  for (const Segment& segment : outcome.ranks[rank].program.segments) {
    for (const Step& step : segment.steps) {
      if (const auto* load = std::get_if<LoadStep>(&step.action))
        names.insert(outcome.job.step.tensor(load->tensor).name);
    }
  }
  return names;
}

void BuildTwoGroups(GraphBuilder& b, int64_t batch) {
  Value x = FloatInput(b, {batch, 200});
  {
    const GraphBuilder::Scope scope(b, "first");
    x = Unary("Relu", Dense(x, "fc1", 128));
  }
  const GraphBuilder::Scope scope(b, "second");
  x = Dense(Unary("Relu", Dense(x, "fc2", 64)), "fc3", 10);
  const BatchStatistics statistics = StatisticsOfBatch(x);
  for (const auto& [name, value] :
       {std::pair{"mean", statistics.mean}, {"variance", statistics.variance}}) {
    const Value running = b.Parameter(name, {10}, /*trainable=*/false);
    b.Update(running, running * 0.9 + value * 0.1);
  }
  b.Output(
      BatchNorm(x, b.Parameter("gamma", {10}), b.Parameter("beta", {10}), statistics, 1e-5, true));
}

TEST(Pipeline, RunningStatisticsAreOneDevicesUnderRandomPlans) {
  Scenario scenario([](GraphBuilder& b) { BuildTwoGroups(b, 5); });
  scenario.hyperparameters.learning_rate.peak = 0.1;
  scenario.steps = 2;
  const Outcome alone = TrainAlone(scenario);
  for (int seed = 0; seed < 12; ++seed) {
    scenario.run.planning.search = {.strategy = ParseStrategy(fmt::format("random:{}", seed)),
                                    .stages = 1 + seed % 3};
    EXPECT_TRUE(Agree(TrainOn(scenario, 4), alone)) << seed;
  }
}

TEST(Pins, EveryArgumentLivesOnItsGroupsRankAndNoOther) {
  for (const int64_t batch : {1, 8}) {
    Scenario scenario([batch](GraphBuilder& b) { BuildTwoGroups(b, batch); });
    scenario.run.planning.pins = {.rules = {{{"first/*"}, {1}}, {{"second/*", "loss/*"}, {2}}},
                                  .default_ranks = {0}};
    scenario.steps = 2;
    const Outcome outcome = TrainOn(scenario, 3);
    EXPECT_THAT(ArgumentsOn(outcome, 0), testing::IsEmpty());
    EXPECT_THAT(ArgumentsOn(outcome, 1),
                testing::UnorderedElementsAre("x", "fc1.weight", "fc1.bias"));
    EXPECT_THAT(ArgumentsOn(outcome, 2),
                testing::UnorderedElementsAre("fc2.weight", "fc2.bias", "fc3.weight", "fc3.bias",
                                              "gamma", "beta", "mean", "variance", "labels"));
    EXPECT_TRUE(Agree(outcome, TrainAlone(scenario)));
  }
}

}  // namespace
}  // namespace partita
