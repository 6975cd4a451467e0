#include "planner/pins/pins.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "io/file.h"
#include "ops_info/ops/functions.h"
#include "planner/pin_scope.h"
#include "planner/planner.h"
#include "program/plan/plan_check.h"
#include "tests/planner/models.h"
#include "tests/support/refusal.h"

namespace partita {
namespace {

using ::testing::ElementsAre;

Plan PlanUnder(const StepGraph& step, const PinRules& rules) {
  PlanRequest request = RequestFor(step, "cpu", 4);
  request.pins = ResolvePins(rules, step, 4);
  Plan plan = FindPlan(request).plan;
  CheckPlan(step, plan);
  return plan;
}

const Stage& StageOf(const StepGraph& step, const Plan& plan, const std::string& name) {
  return plan.devices.stages()[plan.StageOf(
      std::ranges::find(step.operators, name, &Operator::name) - step.operators.begin())];
}

class PinsFile : public ::testing::Test {
 protected:
  Plan Under(const std::string& pins) const {
    return PlanUnder(step_, ParsePins("version: 1\r\n# A comment.\r\n" + pins, "pins.textproto"));
  }

  const StepGraph step_ = Perceptron(64, {32, 64, 64, 16});
};

TEST_F(PinsFile, PlacesOperatorsByTheirNamesOrTheirParameters) {
  const Plan plan =
      Under(R"(pin { match: "layer1/*" ranks: [3, 2] } pin { match: "layer3.weight" ranks: 0 })");
  EXPECT_THAT(StageOf(step_, plan, "layer1/MatMul").ranks, ElementsAre(2, 3));
  EXPECT_THAT(StageOf(step_, plan, "layer3/MatMul").ranks, ElementsAre(0));
}

TEST_F(PinsFile, LeavesTheRestOnTheDefaultRanks) {
  const Plan plan = Under(R"(default_ranks: [0, 1] pin { match: "layer2/*" ranks: 3 })");
  EXPECT_THAT(plan.chunk_stages, ElementsAre(0, 1, 0));
  EXPECT_THAT(StageOf(step_, plan, "layer3/MatMul").ranks, ElementsAre(0, 1));
}

TEST_F(PinsFile, FixesAStrategy) {
  const Plan plan = Under(R"pins(pin { match: "layer1/MatMul" strategy: "(1,2),(2,2)" })pins");
  EXPECT_EQ(ToString(CutsOfInputs(step_.KindOf(0), plan.operators[0].strategy,
                                  StageOf(step_, plan, "layer1/MatMul").mesh)),
            "(1,2),(2,2)");
}

TEST_F(PinsFile, OfVersion1Opens) {
  const std::string path = "tests/planner/pins/pins_version_1.textproto";
  const Plan plan = PlanUnder(step_, ParsePins(ReadTextFile(path, 1 << 20), path));
  const Stage& first = StageOf(step_, plan, "layer1/MatMul");
  EXPECT_THAT(first.ranks, ElementsAre(2, 3));
  EXPECT_EQ(ToString(CutsOfInputs(step_.KindOf(0), plan.operators[0].strategy, first.mesh)),
            "(1,1),(1,2)");
  EXPECT_THAT(StageOf(step_, plan, "layer2/MatMul").ranks, ElementsAre(2, 3));
  EXPECT_THAT(StageOf(step_, plan, "layer3/MatMul").ranks, ElementsAre(0, 1));
}

TEST_F(PinsFile, MayNameEveryRankOfTheLargestCluster) {
  const std::vector<int> all = RankRange(kMaxDevices);
  EXPECT_EQ(ResolvePins({"pins", {{{"layer1/MatMul"}, all}}, all}, step_, kMaxDevices).ranks.at(0),
            all);
}

TEST_F(PinsFile, NamesWhatIsWrong) {
  EXPECT_REFUSED(Under(R"(pin { match: "decoder*" ranks: 0 })"),
                 "pins.textproto: 'decoder*' matches no operator");
  EXPECT_REFUSED(Under(R"(pin { match: "layer*" ranks: 0 } pin { match: "layer2*" ranks: 1 })"),
                 "'layer*' and 'layer2*' contradict each other: both match layer2/MatMul");
  EXPECT_REFUSED(
      Under(R"(pin { match: "layer1*" ranks: [0, 1] } pin { match: "layer2*" ranks: [1, 2] })"),
      "they share rank 1");
  EXPECT_REFUSED(Under(R"(pin { match: "layer1*" ranks: 4 })"), "names rank 4");
  EXPECT_REFUSED(Under(R"pins(pin { match: "layer1*" ranks: 0 strategy: "(2,1),(1,1)" })pins"),
                 "2 pieces cannot be dealt evenly");
  EXPECT_REFUSED(Under(R"pins(pin { match: "layer1*" strategy: "(1,2),(1,1)" })pins"),
                 "one reduced factor");
  EXPECT_REFUSED(Under(R"(pin { match: "layer1*" })"), "a pin needs");
  EXPECT_REFUSED(Under("pin { rank: 0 }"), "line 3");
  EXPECT_REFUSED(ParsePins("version: 2 something_new: 1", "pins.textproto"), "format version 2");
}

TEST(Pins, ThatTheBestPlanKeepsAnywayCostNothing) {
  const StepGraph step = Transformer({.layers = 8, .batch = 64, .sequence = 512, .width = 8192});
  PlanRequest request = RequestFor(step, "a100-40gb", 32);
  request.cluster.between_nodes.bandwidth = 12.5e9;
  request.options.interleave = 1;
  const PlanResult free = FindPlan(request);
  ASSERT_GE(free.plan.devices.stages().size(), 3);
  request.options.interleave.reset();
  const PinRule first{{"embedding"}, free.plan.devices.stages().front().ranks};
  const PinRule last{{"head.weight"}, free.plan.devices.stages().back().ranks};
  for (const std::vector<PinRule>& rules : {std::vector{first}, {last}, {first, last}}) {
    request.pins = ResolvePins({"pins", rules}, step, 32);
    const PlanResult pinned = FindPlan(request);
    EXPECT_LE(*pinned.table_seconds, 1.01 * *free.table_seconds);
    for (const auto& [op, ranks] : request.pins.ranks)
      EXPECT_EQ(pinned.plan.devices.stages()[pinned.plan.StageOf(op)].ranks, ranks);
  }
}

TEST(Pins, HoldWhereTheyPartABlockOrRunAgainstTheRanksOrder) {
  const StepGraph step = Transformer({.layers = 4, .batch = 64});
  const Plan plan = PlanUnder(step, {"pins", {{{"layer2.up*"}, {3}}, {{"layer2.down*"}, {1}}}});
  EXPECT_THAT(StageOf(step, plan, "layer2.up/MatMul").ranks, ElementsAre(3));
  EXPECT_THAT(StageOf(step, plan, "layer2.down/MatMul").ranks, ElementsAre(1));
}

TEST(Pins, OnFourAxesLeaveOtherOperatorsOneToChooseFor) {
  const StepGraph step = Perceptron(64, {32, 64, 64, 16});
  PlanRequest request = RequestFor(step, "h100", 16);
  request.options.stages = 1;
  request.pins = ResolvePins({"pins", {{{"layer1/MatMul"}, {}, "(2,2),(2,2)"}}}, step, 16);
  const Plan plan = FindPlan(request).plan;
  CheckPlan(step, plan);
  const Mesh& mesh = plan.devices.stages()[0].mesh;
  EXPECT_EQ(ToString(CutsOfInputs(step.KindOf(0), plan.operators[0].strategy, mesh)),
            "(2,2),(2,2)");
  ASSERT_EQ(mesh.axes(), 4);
  for (OperatorId op = 1; op < std::ssize(step.operators); ++op) {
    for (int axis = 0; axis < 3; ++axis) {
      const int factor = plan.operators[op].strategy.At(axis);
      EXPECT_TRUE(factor < 0 || step.KindOf(op).roles[factor] == Role::kBatch)
          << step.operators[op].name;
    }
  }
}

TEST(PinScope, PinsWhatIsBuiltInIt) {
  GraphBuilder builder;
  PinRules rules;
  Value x = builder.Input("x", DType::kFloat32, {64, 32});
  {
    const GraphBuilder::Scope outer(builder, "net");
    const PinScope scope(builder, rules, "front", {1});
    x = Unary("Relu", Dense(x, "a", 64));
  }
  {
    const PinScope scope(builder, rules, "back", {2, 3}, "(1,1),(1,2)");
    x = Dense(x, "b", 16);
  }
  const StepGraph step = StepOf(builder, x, LossKind::kMse);
  const Plan plan = PlanUnder(step, rules);
  EXPECT_THAT(StageOf(step, plan, "net/front/a/MatMul").ranks, ElementsAre(1));
  EXPECT_THAT(StageOf(step, plan, "net/front/Relu").ranks, ElementsAre(1));
  EXPECT_THAT(StageOf(step, plan, "back/b/MatMul").ranks, ElementsAre(2, 3));
  EXPECT_EQ(ToString(CutsOfInputs(step.KindOf(2), plan.operators[2].strategy, Mesh({2}))),
            "(1,1),(1,2)");
}

}  // namespace
}  // namespace partita
