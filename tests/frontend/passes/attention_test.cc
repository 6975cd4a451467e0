#include <gmock/gmock.h>

#include <cmath>
#include <limits>
#include <numeric>

#include "frontend/passes/optimize.h"
#include "ops_info/ops/functions.h"
#include "tests/frontend/passes/checks.h"

namespace partita {
namespace {

using testing::Contains;
using testing::Key;
using testing::Not;

constexpr double kInfinity = std::numeric_limits<double>::infinity();
constexpr double kLowest = std::numeric_limits<float>::lowest();

// Builds attention as exporters write it, with heads before positions.
class AttentionTest : public testing::Test {
 protected:
  Value Heads(const std::string& name, int64_t heads = 4) {
    const Value x = builder_.Input(name, DType::kFloat32, {batch_, length_, heads, 6});
    return Transpose(x, {0, 2, 1, 3});
  }

  // Each of 4 / `group` heads, `group` times over.
  Value Repeated(const std::string& name, int64_t group) {
    const Value x = Reshape(Heads(name, 4 / group), {batch_, 4 / group, 1, length_, 6});
    return Reshape(Expand(x, {batch_, 4 / group, group, length_, 6}), {batch_, 4, length_, 6});
  }

  Value Swapped(Value key) const {
    const Value merged = Transpose(Reshape(key, {batch_ * 4, length_, 6}), {0, 2, 1});
    return Reshape(merged, {batch_, 4, 6, length_});
  }

  Value Scores() {
    const Value query = Heads("q");
    return MatMul(query, Swapped(Heads("k")));
  }

  Value Positions(const Shape& shape) {
    std::vector<int64_t> positions(length_);
    std::iota(positions.begin(), positions.end(), 0);
    return builder_.Constant(Array::FromInts(shape, positions));
  }
  Value Queries() { return Positions({length_, 1}); }
  Value Keys() { return Positions({1, length_}); }
  Value Causal() { return Binary("LessOrEqual", Keys(), Queries()); }
  Value Padding() {
    return Reshape(builder_.Input("mask", DType::kBool, {batch_, length_}),
                   {batch_, 1, 1, length_});
  }
  Value Number(double value) { return builder_.Scalar(value, DType::kFloat32); }
  Value Bias(Value visible, double fill) { return Where(visible, Number(0), Number(fill)); }

  static Value GuardedSoftmax(Value scores) {
    const Value p = Softmax(scores, -1);
    return Where(Unary("IsNaN", p), ScalarLike(p, 0), p);
  }

  Graph Attend(Value probabilities, Value values = {}) {
    builder_.Output(Transpose(MatMul(probabilities, values ? values : Heads("v")), {0, 2, 1, 3}));
    return builder_.graph();
  }

  static const Attributes& Settings(const Graph& graph) {
    return OnlyNode(graph, "Attention").attributes;
  }

  GraphBuilder builder_;
  int64_t batch_ = 3;
  int64_t length_ = 5;
};

TEST_F(AttentionTest, TheExportersCausalFormBecomesOneNode) {
  const Value query = Heads("q") * 0.5;
  const Value scores = MatMul(query, Swapped(Repeated("k", 2)) * 0.5) + Bias(Causal(), -kInfinity);
  const Graph graph = OptimizedAndChecked(Attend(GuardedSoftmax(scores), Repeated("v", 2)));
  EXPECT_EQ(CountOps(graph), (OpCounts{{"Attention", 1}}));
  EXPECT_TRUE(Settings(graph).Flag("causal"));
  EXPECT_EQ(Settings(graph).Float("scale"), 0.25);
  EXPECT_EQ(graph.tensors[graph.nodes[0].inputs[1]].shape, (Shape{3, 5, 2, 6}));
}

TEST_F(AttentionTest, OneKeyHeadServesAllQueriesInABatchOfOne) {
  batch_ = 1;
  const Value query = Heads("q");
  const Value scores = MatMul(query, Swapped(Repeated("k", 4))) / 3;
  const Graph graph = OptimizedAndChecked(Attend(Softmax(scores, -1), Repeated("v", 4)));
  EXPECT_EQ(CountOps(graph), (OpCounts{{"Attention", 1}}));
  EXPECT_EQ(graph.tensors[graph.nodes[0].inputs[2]].shape, (Shape{1, 5, 1, 6}));
}

TEST_F(AttentionTest, HeadsRepeatedInTurnAreNotGroups) {
  const auto tiled = [&](const std::string& name) {
    return Reshape(Expand(Reshape(Heads(name, 2), {3, 1, 2, 5, 6}), {3, 2, 2, 5, 6}), {3, 4, 5, 6});
  };
  const Value query = Heads("q");
  const Value scores = MatMul(query, Swapped(tiled("k")));
  const Graph graph = OptimizedAndChecked(Attend(Softmax(scores, -1), tiled("v")));
  EXPECT_EQ(graph.tensors[OnlyNode(graph, "Attention").inputs[1]].shape, (Shape{3, 5, 4, 6}));
}

TEST_F(AttentionTest, PaddingStaysASmallBiasBesideTheCausalFlag) {
  const Value mask = Expand(Binary("And", Causal(), Padding()), {3, 4, 5, 5});
  const Graph graph =
      OptimizedAndChecked(Attend(GuardedSoftmax(Scores() + Bias(mask, -kInfinity))));
  EXPECT_TRUE(Settings(graph).Flag("causal"));
  EXPECT_EQ(graph.tensors[OnlyNode(graph, "Attention").inputs[3]].shape, (Shape{3, 1, 1, 5}));
}

TEST_F(AttentionTest, AHugeCausalMaskIsNeverBuilt) {
  length_ = 100'000;
  const Value in_window = Binary("Less", Queries() - 200'000, Keys());
  const Value mask = Binary("And", Binary("And", Causal(), in_window), Padding());
  const Graph graph = frontend::Optimize(Attend(GuardedSoftmax(Scores() + Bias(mask, -kInfinity))));
  EXPECT_TRUE(Settings(graph).Flag("causal"));
  for (const Tensor& tensor : graph.tensors) {
    EXPECT_LE(NumElements(tensor.shape), 3 * length_ * 4 * 6) << tensor.name;
  }
}

TEST_F(AttentionTest, ABandOfPositionsIsAWindow) {
  length_ = 260;
  batch_ = 1;
  const Value band = Binary("And", Causal(), Binary("Less", Queries() - 7, Keys()));
  const Graph traced = Attend(Softmax(Scores() + Bias(band, kLowest), -1));
  const Graph graph = OptimizedAndChecked(traced);
  EXPECT_EQ(Settings(graph).Int("window"), 7);
  EXPECT_FALSE(Settings(graph).Flag("has_bias"));
  EXPECT_TRUE(
      Settings(frontend::Optimize(traced, true, /*reads_all_masks=*/false)).Flag("has_bias"));
}

TEST_F(AttentionTest, AHugeWindowIsNeverBuilt) {
  length_ = 100'000;
  const Value too_early = Binary("LessOrEqual", Keys(), Queries() - 4096);
  const Value mask = Binary("And", Binary("And", Causal(), Unary("Not", too_early)), Padding());
  const Graph graph = frontend::Optimize(Attend(GuardedSoftmax(Scores() + Bias(mask, -kInfinity))));
  EXPECT_EQ(Settings(graph).Int("window"), 4096);
  for (const Tensor& tensor : graph.tensors) {
    EXPECT_LE(NumElements(tensor.shape), 3 * length_ * 4 * 6) << tensor.name;
  }
}

// transformers numbers a row's documents by a running sum, which is all zeros if none begins.
TEST_F(AttentionTest, ALongRowOfOneDocumentNeedsNoMask) {
  length_ = 100'000;
  const Value documents = CumSum(Expand(builder_.Scalar(0, DType::kInt64), {length_}), 0);
  const Value together = Binary("Equal", Reshape(documents, {length_, 1}), documents);
  const Value mask = Binary("And", Causal(), together);
  const Graph graph = frontend::Optimize(Attend(Softmax(Scores() + Bias(mask, kLowest), -1)));
  EXPECT_EQ(CountOps(graph), (OpCounts{{"Attention", 1}}));
  EXPECT_TRUE(Settings(graph).Flag("causal"));
}

TEST_F(AttentionTest, ABandThatWidensIsNoWindow) {
  length_ = 260;
  batch_ = 1;
  const Value band = Binary("And", Causal(), Binary("LessOrEqual", Queries() / 2, Keys()));
  const Graph graph = OptimizedAndChecked(Attend(Softmax(Scores() + Bias(band, -kInfinity), -1)));
  EXPECT_FALSE(Settings(graph).Has("window"));
  EXPECT_TRUE(Settings(graph).Flag("has_bias"));
}

TEST_F(AttentionTest, AWindowOrAShiftedDiagonalIsNotJustCausal) {
  length_ = 260;
  batch_ = 1;
  const Value shifted = Binary("LessOrEqual", Keys(), Queries() + 1);
  const Value window = Binary("Less", Queries() - 7, Keys());
  const Value bias = Bias(Binary("And", shifted, window), -kInfinity);
  const Graph graph = OptimizedAndChecked(Attend(Softmax(Scores() + bias, -1)));
  EXPECT_FALSE(Settings(graph).Flag("causal"));
  EXPECT_TRUE(Settings(graph).Flag("has_bias"));
}

TEST_F(AttentionTest, AFilledTriangleIsCausal) {
  const Value scores = Where(Unary("Not", Causal()), Number(-1e9), Scores() * 0.4);
  const Graph graph = OptimizedAndChecked(Attend(Softmax(scores, -1)));
  EXPECT_EQ(CountOps(graph), (OpCounts{{"Attention", 1}}));
  EXPECT_TRUE(Settings(graph).Flag("causal"));
}

// A row that a finite mask hides wholly attends to every key, later ones too.
TEST_F(AttentionTest, AFiniteMaskWithPaddingIsKeptWhole) {
  const Value bias = Bias(Binary("And", Causal(), Padding()), kLowest);
  const Graph graph = frontend::Optimize(Attend(Softmax(Scores() + bias, -1)));
  EXPECT_FALSE(Settings(graph).Flag("causal"));
  EXPECT_EQ(graph.tensors[OnlyNode(graph, "Attention").inputs[3]].shape, (Shape{3, 1, 5, 5}));
}

TEST_F(AttentionTest, AFiniteFillThatMayCoverARowStaysInParts) {
  const Value mask = builder_.Input("mask", DType::kBool, {3, 1, 5, 5});
  const Graph graph = OptimizedAndChecked(Attend(Softmax(Where(mask, Scores(), Number(-1e4)), -1)));
  EXPECT_THAT(CountOps(graph), Not(Contains(Key("Attention"))));
}

TEST_F(AttentionTest, ALearnedBiasIsScaledWithTheScores) {
  const Value scores = (Scores() + builder_.Parameter("bias", {4, 5, 5})) * 0.3;
  const Graph graph = OptimizedAndChecked(Attend(Softmax(scores + Bias(Causal(), -kInfinity), -1)));
  EXPECT_TRUE(Settings(graph).Flag("causal"));
  EXPECT_EQ(graph.tensors[OnlyNode(graph, "Attention").inputs[3]].shape, (Shape{1, 4, 5, 5}));
}

TEST_F(AttentionTest, DropoutKeepsItsMaskFusedOrNot) {
  const Graph original = Attend(Dropout(Softmax(Scores(), -1), 0.25, 7));
  EXPECT_EQ(Settings(OptimizedAndChecked(original)).Float("dropout"), 0.25);
  const Graph unfused = OptimizedAndChecked(original, /*fuse_attention=*/false);
  EXPECT_THAT(CountOps(unfused), Not(Contains(Key("Attention"))));
}

TEST_F(AttentionTest, HeadsMergedIntoTheBatchAreFoundAgain) {
  const auto merged = [&](const std::string& name) { return Reshape(Heads(name), {12, 5, 6}); };
  const Value query = merged("q");
  const Value scores = Reshape(MatMul(query, Transpose(merged("k"), {0, 2, 1})), {3, 4, 5, 5});
  const Value masked = Reshape(scores + Bias(Padding(), -kInfinity), {12, 5, 5});
  const Value attended = MatMul(GuardedSoftmax(masked), merged("v"));
  builder_.Output(Transpose(Reshape(attended, {3, 4, 5, 6}), {0, 2, 1, 3}));
  EXPECT_EQ(CountOps(OptimizedAndChecked(builder_.graph())),
            (OpCounts{{"Attention", 1}, {"Reshape", 1}, {"Where", 1}}));
}

TEST_F(AttentionTest, RotaryEmbeddingLeavesNoTranspose) {
  const Value cosine = builder_.Input("cos", DType::kFloat32, {1, 1, 5, 6});
  const Value sine = builder_.Input("sin", DType::kFloat32, {1, 1, 5, 6});
  const auto rotated = [&](Value x) {
    return x * cosine + Concat({-Slice(x, 3, 3, 3), Slice(x, 3, 0, 3)}, 3) * sine;
  };
  const Value query = rotated(Heads("q"));
  const Value scores = MatMul(query, Swapped(rotated(Heads("k"))));
  EXPECT_EQ(CountOps(OptimizedAndChecked(Attend(Softmax(scores, -1)))),
            (OpCounts{{"Attention", 1}, {"Reshape", 2}, {"Rotary", 2}}));
}

TEST_F(AttentionTest, SoftmaxOverQueriesOrBetweenWeightsIsNotAttention) {
  Attend(Softmax(Scores(), 2));
  const Value x = builder_.Input("x", DType::kFloat32, {3, 5, 6});
  const Value gates = Softmax(MatMul(x, builder_.Parameter("router", {6, 4})), -1);
  builder_.Output(MatMul(gates, builder_.Parameter("experts", {4, 6})));
  EXPECT_THAT(CountOps(OptimizedAndChecked(builder_.graph())), Not(Contains(Key("Attention"))));
}

}  // namespace
}  // namespace partita
