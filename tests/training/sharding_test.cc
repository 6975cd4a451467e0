#include <cmath>

#include "tests/io/scratch.h"
#include "tests/training/scenario.h"

namespace partita {
namespace {

Placement On(int ranks, std::vector<Placement::Cut> cuts = {}) {
  return {{LineOf(ranks)}, std::move(cuts)};
}

TEST(Sharding, AMeanOverUnevenRowsDividesByTheGlobalCount) {
  Scenario scenario(
      [](GraphBuilder& b) {
        b.Output(ReduceMean(FloatInput(b, {3, 4}) + b.Parameter("w", {3, 4}), {0, 1}));
      },
      LossKind::kModel, {{"w", Counting({3, 4})}});
  scenario.data = {{"x", Filled({3, 4}, 0)}};
  const Outcome outcome = TrainOn(scenario, On(2));
  EXPECT_EQ(outcome.ranks[1].held.at("w").shape(), (Shape{1, 4}));
  EXPECT_DOUBLE_EQ(outcome.step().loss, 5.5);
  EXPECT_TRUE(AllNear(outcome.Fall("w"), 1.0 / 12));
}

TEST(Sharding, WhatIsAddedToAPartialSumIsAddedOnce) {
  Scenario scenario(
      [](GraphBuilder& b) { b.Output(SumOfAll(FloatInput(b, {10}) * b.Parameter("w", {})) + 10); },
      LossKind::kModel, {{"w", Filled({}, 1)}});
  scenario.data = {{"x", Counting({10})}};
  EXPECT_EQ(TrainOn(scenario, On(2)).step().loss, 55);
}

TEST(Sharding, AProductSplitOnItsInnerDimensionGetsItsBiasOnce) {
  Scenario scenario([](GraphBuilder& b) { b.Output(Dense(FloatInput(b, {2, 6}), "a", 3)); },
                    LossKind::kMse, {{"a.weight", Filled({6, 3}, 1)}, {"a.bias", Filled({3}, 10)}});
  scenario.data = {{"x", Filled({2, 6}, 1)}, {"labels", Filled({2, 3}, 0)}};
  scenario.keep_outputs = true;
  const Outcome outcome = TrainOn(scenario, On(2, {{"a/MatMul", 0, 1}, {"*"}}));
  EXPECT_EQ(outcome.ranks[1].held.at("a.weight").shape(), (Shape{3, 3}));
  EXPECT_TRUE(AllNear(outcome.outputs[0][0], 16));
  EXPECT_TRUE(Agree(outcome, TrainAlone(scenario)));
}

TEST(Sharding, TheLossIsOverAllRanksLabels) { ExpectLossOverSixteenLabels(On(4)); }

TEST(Sharding, LabelsAtTheEdgesOfSplitClassesAreFound) {
  Scenario scenario([](GraphBuilder& b) { b.Output(Dense(FloatInput(b, {8, 2}), "a", 11)); },
                    LossKind::kCrossEntropy, {{"a.bias", Filled({11}, 3)}});
  scenario.data = {{"x", Filled({8, 2}, 0)},
                   {"labels", Array::FromInts({8}, {0, 2, 3, 5, 6, 8, 9, 10})}};
  const Outcome outcome = TrainOn(scenario, On(4, {{"a/MatMul", 1, 1},
                                                   {"a/Add", 0, 1},
                                                   {"loss/*ReduceMax", 0, 1},
                                                   {"loss/*CrossEntropySums", 0, 1}}));
  EXPECT_NEAR(outcome.step().loss, std::log(11), 1e-12);
  const std::vector<double> gradient = outcome.Fall("a.bias").ToDoubles();
  for (int c = 0; c < 11; ++c)
    EXPECT_NEAR(gradient[c], 1.0 / 11 - (c == 1 || c == 4 || c == 7 ? 0 : 1.0 / 8), 1e-12) << c;
}

TEST(Sharding, TheGlobalNormCountsEachElementOnce) {
  Scenario scenario(
      [](GraphBuilder& b) {
        b.Output(SumOfAll(FloatInput(b, {9}) * b.Parameter("w", {9})) + b.Parameter("b", {}) * 4);
      },
      LossKind::kModel);
  scenario.data = {{"x", Filled({9}, 1)}};
  const Outcome outcome = TrainOn(scenario, On(4));
  EXPECT_TRUE(CopiesAreIdentical(outcome, "b", 4));
  EXPECT_EQ(outcome.ranks[0].held.at("w").size(), 3);
  EXPECT_DOUBLE_EQ(outcome.step().gradient_norm, 5);
}

TEST(Sharding, FewerKeyHeadsThanRanksGiveOneDevicesGradients) {
  const Scenario scenario(
      [](GraphBuilder& b) {
        const Value x = FloatInput(b, {2, 3, 4});
        const Value q = Reshape(Dense(x, "q", 16), {2, 3, 8, 2});
        const Value k = Reshape(Dense(x, "k", 4), {2, 3, 2, 2});
        const Value v = Reshape(Dense(x, "v", 4), {2, 3, 2, 2});
        b.Output(Attention(q, k, v, {.causal = true}));
      },
      LossKind::kMse);
  const Outcome alone = TrainAlone(scenario);
  for (const Mesh& mesh : {Mesh({4}), Mesh({2, 2})}) {
    EXPECT_TRUE(
        Agree(TrainOn(scenario, {{mesh}, {{"Attention", 0, 2}, {"?/MatMul*", 1, 1}}}), alone));
  }
}

TEST(Sharding, DropoutHasOneMaskForEveryPlanAndAnotherForEachStepAndNode) {
  Scenario scenario(
      [](GraphBuilder& b) {
        const Value x = FloatInput(b, {8, 64}) * b.Parameter("w", {});
        b.Output(Dropout(x, 0.5, 0));
        b.Output(Dropout(x, 0.5, 1));
      },
      LossKind::kMse, {{"w", Filled({}, 1)}});
  scenario.data = {{"x", Filled({8, 64}, 1)}, {"labels", Filled({8, 64}, 0)}};
  scenario.hyperparameters.learning_rate.peak = 0;
  scenario.steps = 2;
  scenario.keep_outputs = true;
  const Outcome alone = TrainAlone(scenario);
  for (const int dim : {0, 1, kNone})
    EXPECT_TRUE(Agree(TrainOn(scenario, On(3, {{"Dropout*", 0, dim}})), alone)) << dim;
  EXPECT_TRUE(Agree(TrainOn(scenario, Placement{.microbatches = 3}), alone));
  EXPECT_NE(alone.outputs[0][0].ToDoubles(), alone.outputs[1][0].ToDoubles());
  EXPECT_NE(alone.outputs[0][0].ToDoubles(), alone.outputs[0][1].ToDoubles());
}

TEST(Sharding, BatchNormSpansTheGlobalBatch) {
  Scenario scenario(
      [](GraphBuilder& b) {
        const Value x = FloatInput(b, {4, 1});
        const Value running = b.Parameter("running", {1}, /*trainable=*/false);
        const BatchStatistics statistics = StatisticsOfBatch(x);
        b.Output(
            BatchNorm(x, b.Parameter("scale", {1}), b.Parameter("bias", {1}), statistics, 0, true));
        b.Output(statistics.mean);
        b.Output(statistics.variance);
        b.Update(running, running * 0.9 + statistics.mean * 0.1);
      },
      LossKind::kMse, {{"running", Filled({1}, 0)}});
  scenario.data = {{"x", Array::FromDoubles({4, 1}, {0, 0, 10, 10})}, {"labels", Counting({4, 1})}};
  scenario.keep_outputs = true;
  const Outcome outcome = TrainOn(scenario, On(2));
  EXPECT_TRUE(AllNear(outcome.outputs[0][1], 5));
  EXPECT_TRUE(AllNear(outcome.outputs[0][2], 25));
  for (const Outcome::Rank& rank : outcome.ranks)
    EXPECT_TRUE(AllNear(rank.held.at("running"), 0.5, 1e-7));  // 0.1 is a float32 constant.
  EXPECT_TRUE(Agree(outcome, TrainAlone(scenario)));
}

TEST(Sharding, LayerNormsParametersStayIdenticalWithTheSequenceSplit) {
  Scenario scenario(
      [](GraphBuilder& b) {
        const Value x = FloatInput(b, {2, 7, 6});
        b.Output(LayerNorm(x, b.Parameter("scale", {6}), b.Parameter("bias", {6}), 1e-5));
      },
      LossKind::kMse);
  scenario.run.job.precision = DType::kFloat32;
  scenario.run.job.optimizer = JobOptions::Optimizer::kAdamW;
  scenario.hyperparameters.learning_rate.peak = 0.01;
  scenario.steps = 20;
  const Outcome outcome = TrainOn(scenario, On(4, {{"LayerNorm", 0, 1}}));
  EXPECT_TRUE(CopiesAreIdentical(outcome, "scale", 4));
  EXPECT_TRUE(CopiesAreIdentical(outcome, "bias", 4));
  EXPECT_TRUE(Agree(outcome, TrainAlone(scenario), 1e-5));
}

TEST(Sharding, SliceBoundsAreGlobal) {
  const Scratch scratch;
  Scenario scenario(nullptr, LossKind::kMse);
  scenario.run.job.load = ModelFile(scratch.Write("model.onnxtxt", R"(
    <ir_version: 10, opset_import: ["" : 18]>
    slices (float[1, 8] x) => (float[1, 6] tail, float[1, 8] reversed)
    <float[8] w = {1, 1, 1, 1, 1, 1, 1, 1}, int64[1] axis = {1}, int64[1] from = {-6},
     int64[1] most = {9223372036854775807}, int64[1] least = {-9223372036854775807},
     int64[1] back = {-1}>
    {
      [product] y = Mul (x, w)
      tail = Slice (y, from, most, axis)
      reversed = Slice (y, most, least, axis, back)
    })"));
  scenario.run.job.model.unfreeze = {"w"};
  scenario.data = {{"x", Counting({1, 8})}, {"labels", Filled({1, 6}, 0)}};
  scenario.keep_outputs = true;
  const Outcome outcome = TrainOn(scenario, On(2, {{"product*", 0, 1}}));
  EXPECT_EQ(outcome.ranks[1].held.at("w").size(), 4);
  EXPECT_THAT(outcome.outputs[0][0].ToDoubles(), testing::ElementsAre(2, 3, 4, 5, 6, 7));
  EXPECT_THAT(outcome.outputs[0][1].ToDoubles(), testing::ElementsAre(7, 6, 5, 4, 3, 2, 1, 0));
  EXPECT_TRUE(Agree(outcome, TrainAlone(scenario)));
}

}  // namespace
}  // namespace partita
