#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>

#include "cost_model/kernel_cost.h"
#include "cost_model/operator_cost.h"
#include "cost_model/resharding.h"
#include "ops_info/op_info.h"
#include "ops_info/ops/functions.h"
#include "tests/support/refusal.h"

namespace partita {
namespace {

using ::testing::ElementsAre;
using ::testing::IsSupersetOf;

// Round numbers, so that costs can be worked out on paper: memory moves 1 GB/s and arithmetic
// takes no time, links carry 100 MB/s, and nothing has a latency.
Cluster PaperCluster() {
  return ParseCluster(R"(version: 1 devices: 1050 devices_per_node: 1050
                         device { memory_bytes: 1e12 matrix_flops_16: 1e30 matrix_flops_32: 1e30
                                  matrix_flops_64: 1e30 vector_flops: 1e30 memory_bandwidth: 1e9 }
                         inside_node { bandwidth: 1e8 })",
                      "paper");
}

// The kind of the one node that `apply` makes, with every input's gradient wanted.
template <typename Apply>
OperatorKind KindOf(const std::vector<Shape>& shapes, const Apply& apply) {
  GraphBuilder builder;
  std::vector<Value> inputs;
  KindKey key;
  for (const Shape& shape : shapes) {
    inputs.push_back(builder.Input(fmt::format("x{}", inputs.size()), DType::kFloat32, shape));
    key.inputs.push_back({FactoredType::Of({DType::kFloat32, shape}), true});
  }
  key.outputs.push_back({FactoredType::Of(Value(apply(inputs)).tensor().type()), true});
  EXPECT_EQ(builder.graph().nodes.size(), 1);
  return MakeKind(builder.graph().nodes[0], key);
}

OperatorKind Relu() {
  return KindOf({{2, 4, 8, 16}}, [](const auto& x) { return Unary("Relu", x[0]); });
}
OperatorKind SoftmaxOnAxis2() {
  return KindOf({{8, 8, 8, 16}}, [](const auto& x) { return Softmax(x[0], 2); });
}
OperatorKind Product() {
  return KindOf({{2, 4, 8, 16}, {2, 4, 16, 32}}, [](const auto& x) { return MatMul(x[0], x[1]); });
}
OperatorKind Sum(const Shape& second) {
  return KindOf({{64, 32}, second}, [](const auto& x) { return x[0] + x[1]; });
}

class StrategyCosts : public ::testing::Test {
 protected:
  std::vector<StrategyCost> List(const OperatorKind& kind) const {
    return ListStrategyCosts(kind, cluster_, ranks_, 0);
  }

  StrategyCost Listed(const OperatorKind& kind, const std::string& cuts,
                      const std::vector<int>& ranks) const {
    const std::vector<StrategyCost> all = ListStrategyCosts(kind, cluster_, ranks, 0);
    const auto found = std::ranges::find(all, ParseCuts(cuts), &StrategyCost::cuts);
    EXPECT_NE(found, all.end()) << cuts << " is not listed";
    return found == all.end() ? StrategyCost() : *found;
  }

  struct Resolved {
    Mesh mesh;
    OperatorCost cost;
    OpTypes slices;
  };

  Resolved Resolve(const OperatorKind& kind, const std::string& cuts) const {
    const auto [mesh, strategy] = ResolveCuts(kind, ParseCuts(cuts), ranks_.size());
    Resharder resharder(cluster_, MeshLinks::Of(cluster_, {ranks_, mesh}), 0);
    return {mesh, CostOf(kind, strategy, resharder),
            LocalTypes(kind, 0, strategy, resharder.site())};
  }

  // For an operator of one input whose gradient is one kernel on (dy, y).
  void ExpectCostsFollowFromLayouts(const OperatorKind& kind, const std::string& gradient) const {
    const std::vector<StrategyCost> all = List(kind);
    ASSERT_GT(all.size(), 50);
    for (const StrategyCost& listed : all) {
      SCOPED_TRACE(ToString(listed.cuts));
      const auto& [mesh, strategy] = listed.strategy;
      ASSERT_EQ(mesh.size(), 1024);
      const Layout input = kind.factors().InputLayout(strategy, 0);
      const Layout output = kind.factors().OutputLayout(strategy, 0);
      const TensorType x = LocalTypeOf(kind.InputType(0), input, {mesh});
      const TensorType y = LocalTypeOf(kind.OutputType(0), output, {mesh});
      const Attributes& attributes = kind.node().attributes;
      EXPECT_DOUBLE_EQ(listed.compute_seconds,
                       KernelSeconds(cluster_.device, kind.node().op, {attributes, {x}, {y}}) +
                           KernelSeconds(cluster_.device, gradient, {attributes, {y, y}, {x}}));
      EXPECT_EQ(listed.operand_bytes, 4 * (NumElements(x.shape) + NumElements(y.shape)));
      Resharder resharder(cluster_, MeshLinks::Of(cluster_, {ranks_, mesh}), 0);
      EXPECT_EQ(listed.traffic_seconds,
                resharder.Seconds(kind.OutputType(0), output, output.WithoutPartial()));
      EXPECT_EQ(listed.traffic_bytes, 0);
    }
  }

  const Cluster cluster_ = PaperCluster();
  const DeviceManager devices_ = DeviceManager::Divide(RankRange(1050), {1024, 26});
  const std::vector<int> ranks_ = devices_.stages()[0].ranks;
};

TEST_F(StrategyCosts, OfReluFollowFromLayouts) { ExpectCostsFollowFromLayouts(Relu(), "ReluGrad"); }

TEST_F(StrategyCosts, OfSoftmaxFollowFromLayouts) {
  ExpectCostsFollowFromLayouts(SoftmaxOnAxis2(), "SoftmaxGrad");
}

TEST_F(StrategyCosts, SoftmaxNeverCutsItsAxis) {
  for (const StrategyCost& listed : List(SoftmaxOnAxis2())) EXPECT_EQ(listed.cuts[0][2], 1);
  EXPECT_REFUSED(Resolve(SoftmaxOnAxis2(), "(1,1,2,1)"),
                 "dimension 2 of input 0 cannot be cut: Softmax needs it whole");
}

// Forward reads and writes the slice, and backward reads two and writes one: 20 bytes an element.
TEST_F(StrategyCosts, EqualThoseWorkedOutOnPaper) {
  EXPECT_NEAR(Listed(Relu(), "(1,1,1,1)", ranks_).compute_seconds, 1024 * 20e-9, 1e-15);
  EXPECT_NEAR(Listed(Relu(), "(2,4,1,2)", ranks_).compute_seconds, 64 * 20e-9, 1e-15);
  EXPECT_NEAR(Listed(Relu(), "(2,4,8,16)", ranks_).compute_seconds, 20e-9, 1e-15);
  EXPECT_NEAR(Listed(SoftmaxOnAxis2(), "(8,8,1,16)", ranks_).compute_seconds, 8 * 20e-9, 1e-15);
  EXPECT_EQ(Listed(SoftmaxOnAxis2(), "(2,1,1,4)", ranks_).operand_bytes, 2 * 4 * 1024);
  // The bias's gradient of 128 bytes is summed over 8 ranks, each of which sends 2 x 7/8 of it.
  const StrategyCost by_rows = Listed(Sum({32}), "(8,1),(1)", RankRange(8));
  EXPECT_DOUBLE_EQ(by_rows.traffic_bytes, 224);
  EXPECT_NEAR(by_rows.traffic_seconds, 224 / 1e8, 1e-12);
}

TEST_F(StrategyCosts, ReluCutEverywhereNeedsNoCollective) {
  const Resolved relu = Resolve(Relu(), "(2,4,8,16)");
  EXPECT_THAT(relu.mesh.shape(), ElementsAre(2, 4, 8, 16));
  EXPECT_THAT(relu.slices.inputs[0].shape, ElementsAre(1, 1, 1, 1));
  EXPECT_THAT(relu.slices.outputs[0].shape, ElementsAre(1, 1, 1, 1));
  EXPECT_EQ(ToString(relu.cost.outputs[0], relu.mesh), "(0 1 2 3)");
  EXPECT_EQ(relu.cost.input_gradients[0], relu.cost.inputs[0]);
  EXPECT_EQ(relu.cost.inner_traffic_seconds, 0);
  EXPECT_REFUSED(Resolve(Relu(), "(2,4,8)"), "input 0 has rank 4, but the strategy has 3 cuts");
}

TEST_F(StrategyCosts, MatMulCutOnItsInnerDimensionIsPartial) {
  const Resolved product = Resolve(Product(), "(2,4,8,16),(2,4,16,1)");
  EXPECT_THAT(product.slices.inputs[0].shape, ElementsAre(1, 1, 1, 1));
  EXPECT_THAT(product.slices.inputs[1].shape, ElementsAre(1, 1, 1, 32));
  EXPECT_EQ(product.mesh.SizeAlong(product.cost.outputs[0].PartialAxes()), 16);
  EXPECT_EQ(product.cost.input_gradients[0]->PartialAxes(), 0);
  EXPECT_EQ(product.mesh.SizeAlong(product.cost.input_gradients[1]->PartialAxes()), 8);
}

TEST_F(StrategyCosts, MatMulCutOnItsColumnsIsNotPartial) {
  const Resolved product = Resolve(Product(), "(2,4,8,1),(2,4,1,16)");
  EXPECT_EQ(product.cost.outputs[0].PartialAxes(), 0);
  EXPECT_THAT(product.slices.outputs[0].shape, ElementsAre(1, 1, 1, 2));
}

TEST_F(StrategyCosts, IllegalOnesAreRefusedWithTheirReasons) {
  EXPECT_REFUSED(Resolve(Product(), "(2,2,8,16),(2,4,16,1)"),
                 "dimension 1 of input 0 and dimension 1 of input 1 are one free factor");
  EXPECT_REFUSED(Resolve(Product(), "(2,4,8,16),(2,4,8,1)"),
                 "dimension 3 of input 0 and dimension 2 of input 1 are one reduced factor");
  EXPECT_REFUSED(Resolve(Product(), "(0,4,8,16),(2,4,16,1)"), "has a cut of 0");
  EXPECT_REFUSED(Resolve(Product(), "(2,4,8,16)"), "has 2 inputs");
  EXPECT_REFUSED(Resolve(Relu(), "(1,3,1,1)"), "3 pieces cannot be dealt evenly");
  EXPECT_REFUSED(ParseCuts("2,4"), "is not a strategy");
}

TEST_F(StrategyCosts, AddListsEveryWayToUseEightRanks) {
  std::vector<std::string> listed;
  for (const StrategyCost& cost : ListStrategyCosts(Sum({32}), cluster_, RankRange(8), 0))
    listed.push_back(ToString(cost.cuts));
  EXPECT_THAT(listed,
              IsSupersetOf({"(8,1),(1)", "(4,2),(2)", "(2,4),(4)", "(1,8),(8)", "(1,1),(1)"}));
}

TEST_F(StrategyCosts, ABroadcastDimensionIsNeverCut) {
  for (const StrategyCost& cost : ListStrategyCosts(Sum({1, 32}), cluster_, RankRange(8), 0))
    EXPECT_EQ(cost.cuts[1][0], 1);
  EXPECT_REFUSED(ResolveCuts(Sum({1, 32}), ParseCuts("(2,1),(2,1)"), 8), "its extent is 1");
}

}  // namespace
}  // namespace partita
