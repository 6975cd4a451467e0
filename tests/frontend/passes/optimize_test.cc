#include <gmock/gmock.h>

#include <cmath>
#include <numbers>

#include "frontend/passes/parameter_roles.h"
#include "ops_info/ops/functions.h"
#include "ops_info/ops/scans.h"
#include "tests/frontend/passes/checks.h"

namespace partita {
namespace {

using testing::Contains;
using testing::Key;
using testing::Not;

class OptimizeTest : public testing::Test {
 protected:
  Graph Optimized(const std::vector<Value>& outputs) {
    Graph graph = builder_.graph();
    for (const Value& output : outputs) graph.outputs.push_back(output.id());
    return OptimizedAndChecked(graph);
  }
  OpCounts OpsOf(Value output) { return CountOps(Optimized({output})); }
  Value Ints(const Shape& shape, const std::vector<int64_t>& values) {
    return builder_.Constant(Array::FromInts(shape, values));
  }
  static Value Power(Value x, double exponent) { return Binary("Pow", x, ScalarLike(x, exponent)); }

  GraphBuilder builder_;
  Value x_ = builder_.Input("x", DType::kFloat32, {3, 4, 6});
  Value scale_ = builder_.Parameter("scale", {6});
  Value bias_ = builder_.Parameter("bias", {6});
};

TEST_F(OptimizeTest, GeluIsFoundHoweverItIsBracketed) {
  const Value erf = Unary("Erf", x_ / std::numbers::sqrt2);
  for (const Value& y : {x_ * (erf + 1) * 0.5, (x_ * 0.5) * (erf + 1), x_ * (erf * 0.5 + 0.5)}) {
    EXPECT_EQ(OpsOf(y), (OpCounts{{"Gelu", 1}}));
  }
  const double slope = std::sqrt(2 / std::numbers::pi);
  for (const Value& inner :
       {(x_ + Power(x_, 3) * 0.044715) * slope, x_ * slope * (x_ * 0.044715 * x_ + 1)}) {
    EXPECT_EQ(OpsOf(x_ * 0.5 * (Unary("Tanh", inner) + 1)), (OpCounts{{"GeluTanh", 1}}));
  }
  EXPECT_THAT(OpsOf(x_ * (Unary("Erf", x_ * 0.7) + 1) * 0.5), Not(Contains(Key("Gelu"))));
}

TEST_F(OptimizeTest, JoinedChannelsAreConvolvedApart) {
  const Value keys = builder_.Input("keys", DType::kFloat32, {3, 4, 2});
  const Value values = builder_.Input("values", DType::kFloat32, {3, 4, 4});
  const Value weight = builder_.Parameter("weight", {6, 3});
  const Value y = Unary("Silu", CausalConv(Concat({keys, values}, 2), weight) + bias_);
  // Only the weight and the bias are still split.
  EXPECT_EQ(CountOps(Optimized(Split(y, 2, {2, 4}))),
            (OpCounts{{"Add", 2}, {"CausalConv", 2}, {"Silu", 2}, {"Split", 2}}));
}

TEST_F(OptimizeTest, SiluNeedsTheSameOperandTwice) {
  EXPECT_EQ(OpsOf(Unary("Sigmoid", x_) * x_), (OpCounts{{"Silu", 1}}));
  EXPECT_THAT(OpsOf(x_ * Unary("Sigmoid", x_ * 1.702)), Not(Contains(Key("Silu"))));
}

TEST_F(OptimizeTest, NormsTakeInTheirScaleAndBias) {
  const Value centered = x_ - ReduceMean(x_, {-1}, true);
  const Value deviation = Unary("Sqrt", ReduceMean(Power(centered, 2), {-1}, true) + 1e-5);
  const Graph layer = Optimized({centered / deviation * scale_ + bias_});
  EXPECT_EQ(CountOps(layer), (OpCounts{{"LayerNorm", 1}}));
  EXPECT_FALSE(layer.nodes[0].attributes.Flag("rms"));

  const Value radicand = ReduceMean(x_ * x_, {-1}, true) + 1e-6;
  for (const Value& inverse :
       {Unary("Reciprocal", Unary("Sqrt", radicand)), Power(radicand, -0.5)}) {
    const Graph rms = Optimized({scale_ * (x_ * inverse)});
    EXPECT_EQ(CountOps(rms), (OpCounts{{"LayerNorm", 1}}));
    EXPECT_TRUE(rms.nodes[0].attributes.Flag("rms"));
  }
}

TEST_F(OptimizeTest, OtherNormalisationsStayInParts) {
  for (const Value& squares : {ReduceMean(x_ * x_, {1}, true), ReduceSum(x_ * x_, {2}, true)}) {
    EXPECT_THAT(OpsOf(x_ / Unary("Sqrt", squares + 1e-5)), Not(Contains(Key("LayerNorm"))));
  }
}

TEST_F(OptimizeTest, AWeightIsNeverTransposed) {
  const Value weight = builder_.Parameter("weight", {5, 6});
  const Graph graph = Optimized({MatMul(x_, Transpose(weight, {1, 0}))});
  ASSERT_EQ(graph.nodes.size(), 1);
  EXPECT_EQ(graph.nodes[0].attributes.String("equation"), "bmk,nk->bmn");
}

TEST_F(OptimizeTest, ReshapesAndTransposesMergeAndCancel) {
  const Value swapped = Transpose(Reshape(x_, {12, 6}), {1, 0});
  EXPECT_EQ(OpsOf(Reshape(swapped, {6, 3, 4})), (OpCounts{{"Transpose", 1}}));
  EXPECT_EQ(OpsOf(Transpose(Reshape(swapped, {6, 3, 4}), {1, 2, 0})), OpCounts{});
  EXPECT_EQ(OpsOf(Transpose(Reshape(x_, {3, 1, 24}), {1, 0, 2})), (OpCounts{{"Reshape", 1}}));
}

TEST_F(OptimizeTest, SlicesThatShareOutAnAxisBecomeASplit) {
  const Value q = Slice(x_, 2, 0, 2);
  const Value k = Slice(x_, 2, 2, 2);
  EXPECT_EQ(CountOps(Optimized({q, k, Slice(x_, 2, 4, 2)})), (OpCounts{{"Split", 1}}));
  EXPECT_EQ(CountOps(Optimized({q, k})), (OpCounts{{"Slice", 2}}));
}

TEST_F(OptimizeTest, EqualWorkIsDoneOnce) {
  EXPECT_EQ(OpsOf(Unary("Exp", x_ * 2) + Unary("Exp", x_ * 2)),
            (OpCounts{{"Add", 1}, {"Exp", 1}, {"Mul", 1}}));
}

TEST_F(OptimizeTest, AConstantDoesNotTieRowsTogether) {
  const Value positions = Ints({3, 4}, {0, 2, 1, 3, 0, 2, 1, 3, 0, 2, 1, 3});
  const Graph graph = Optimized({x_ + Gather(builder_.Parameter("table", {9, 6}), positions, 0)});
  EXPECT_EQ(CountOps(graph), (OpCounts{{"Add", 1}, {"Gather", 1}}));
  EXPECT_EQ(graph.tensors[OnlyNode(graph, "Gather").inputs[1]].shape, (Shape{1, 4}));
}

TEST_F(OptimizeTest, AGatherFromAUniformConstantIgnoresItsIndices) {
  const Value ids = builder_.Input("ids", DType::kInt64, {3, 4});
  const Value ones = Gather(Full(builder_, {9, 6}, 1, DType::kFloat32), ids, 0);
  EXPECT_EQ(OpsOf(x_ * ones), OpCounts{});
}

TEST_F(OptimizeTest, PickingOnePositionOfEachRowStaysWithinRows) {
  const Value scores = builder_.Input("scores", DType::kFloat32, {3, 4});
  const Value best = Reshape(TopIndices(scores, 1, 1), {3});
  const Value flat = Reshape(x_, {12, 6});
  EXPECT_THAT(OpsOf(Gather(flat, best + Ints({3}, {0, 4, 8}), 0)), Not(Contains(Key("Gather"))));
  EXPECT_THAT(OpsOf(Gather(flat, best + Ints({3}, {0, 3, 6}), 0)), Contains(Key("Gather")));
}

TEST_F(OptimizeTest, AGradientPassesNoComparisonOrIndex) {
  const Value gate = Cast(Binary("Less", bias_, x_), DType::kFloat32);
  const Value y = x_ * scale_ * gate;
  const std::vector<bool> reached = frontend::ReachedByGradient(builder_.graph(), {y.id()});
  EXPECT_TRUE(reached[scale_.id()]);
  EXPECT_FALSE(reached[bias_.id()]);
}

}  // namespace
}  // namespace partita
