#include "ops_info/step/channels_last.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <numeric>
#include <random>

#include "ops_info/ops/functions.h"
#include "tests/support/arrays.h"
#include "tests/support/evaluate.h"

namespace partita {
namespace {

class ChannelsLastTest : public testing::Test {
 protected:
  Value Weight(Shape shape) {
    return b_->Parameter("w" + std::to_string(b_->graph().tensors.size()), std::move(shape));
  }
  Window Same(Value x, int64_t stride = 1) {
    const Shape ones(x.rank() - 2, 1);
    return {Shape(ones.size(), stride), ones, ones, ones};
  }
  Value Convolved(Value x, int64_t channels) {
    Shape shape(x.rank(), 3);
    shape[0] = channels;
    shape[1] = x.dim(1);
    return Conv(x, Weight(shape), Same(x)) * 0.2;
  }
  Value Normalized(Value x) {
    return BatchNorm(x, Weight({x.dim(1)}), Weight({x.dim(1)}), StatisticsOfBatch(x), 0.1, true);
  }

  // Expects the same result as before the pass, and returns how many Transposes are left.
  int64_t TransposesLeft(Value output) {
    b_->Output(output);
    const Graph& before = b_->graph();
    const Graph after = KeepChannelsLast(before);
    std::map<std::string, Array> leaves;
    for (const Tensor& tensor : before.tensors) {
      if (tensor.producer == kNone) leaves[tensor.name] = RandomArray(tensor.type(), leaves.size());
    }
    EXPECT_TRUE(ArraysNear(EvaluateGraph(after, leaves)[0], EvaluateGraph(before, leaves)[0],
                           ToleranceOf(DType::kFloat32)))
        << ToString(after);
    return std::ranges::count(after.nodes, "Transpose", &Node::op);
  }

  std::optional<GraphBuilder> b_{std::in_place};
};

TEST_F(ChannelsLastTest, AResidualNetworkTransposesOnlyItsInput) {
  Value x = Convolved(b_->Input("x", DType::kFloat32, {2, 3, 6, 5}), 4) + Weight({4, 1, 1});
  x = MaxPool(Unary("Relu", Normalized(x)), {3, 3}, Same(x, 2));
  for (int block = 0; block < 2; ++block) {
    const Value gate = Unary("Sigmoid", Convolved(ReduceMean(x, {2, 3}, true), 4));
    x = Unary("Relu", x + Normalized(Convolved(x, 4)) * gate);
  }
  EXPECT_EQ(TransposesLeft(MatMul(ReduceMean(x, {2, 3}), Weight({4, 7}))), 1);
}

TEST_F(ChannelsLastTest, AModelsOwnTransposesCancelToo) {
  Value x = Convolved(Transpose(b_->Input("x", DType::kFloat32, {2, 7, 3}), {0, 2, 1}), 4);
  x = x + Transpose(MatMul(Transpose(x, {0, 2, 1}), Weight({4, 4})), {0, 2, 1});
  x = Convolved(Concat({x, Slice(x, 1, 1, 2)}, 1), 5);
  EXPECT_EQ(TransposesLeft(Transpose(x, {0, 2, 1})), 0);
}

TEST_F(ChannelsLastTest, RandomGraphsKeepTheirValues) {
  std::mt19937 random(1);
  for (int round = 0; round < 60; ++round) {
    b_.emplace();
    Shape shape(3 + round % 3);
    for (int64_t& extent : shape) extent = 1 + random() % 3;
    Value x = Convolved(b_->Input("x", DType::kFloat32, shape), 3);
    for (int step = 0; step < 6; ++step) {
      const int axis = random() % x.rank();
      Shape dims = x.shape();
      switch (random() % 8) {
        case 0: x = Convolved(x, 2); break;
        case 1: x = Concat({x, Softmax(x, axis)}, axis); break;
        case 2: x = x - ReduceMax(x, {axis}, true); break;
        case 3: x = Weight({dims.begin() + axis, dims.end()}) * x; break;
        case 4: x = Unslice(CumSum(x, axis), axis, 1, dims[axis] + 1); break;
        case 5: x = Gather(x, Iota(*b_, 1), axis); break;
        case 6: x = Weight(dims) + Normalized(x); break;
        default:
          std::iota(dims.begin(), dims.end(), 0);
          std::ranges::shuffle(dims, random);
          x = Transpose(x, dims);
      }
    }
    TransposesLeft(x);
  }
}

}  // namespace
}  // namespace partita
