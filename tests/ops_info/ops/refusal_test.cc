#include "tests/support/refusal.h"

#include <limits>

#include "ops_info/op_info.h"
#include "ops_info/ops/experts.h"
#include "ops_info/ops/functions.h"
#include "ops_info/ops/scans.h"

namespace partita {
namespace {

constexpr int64_t kHuge = std::numeric_limits<int64_t>::max();

class RefusalTest : public testing::Test {
 protected:
  Value In(Shape shape, DType dtype = DType::kFloat32) {
    return builder_.Input(std::to_string(builder_.graph().tensors.size()), dtype, std::move(shape));
  }
  Value Indices(Shape shape) { return In(std::move(shape), DType::kInt64); }

  GraphBuilder builder_;
};

TEST_F(RefusalTest, Elementwise) {
  EXPECT_REFUSED(In({2, 3}) + In({4}), "Add: shapes [2,3] and [4] do not broadcast");
  EXPECT_REFUSED(In({2}) * Indices({2}), "the second input is int64[2], but must be of type");
  EXPECT_REFUSED(Unary("Exp", Indices({2})), "must be of a float type");
  EXPECT_REFUSED(Unary("Not", In({2})), "must be of type bool");
  EXPECT_REFUSED(Unary("Add", In({2})), "it takes 2 inputs, not 1");
  EXPECT_REFUSED(Unary("Frobnicate", In({2})), "no operator named 'Frobnicate'");
  EXPECT_REFUSED(Where(In({2}), In({2}), In({2})), "the condition is");
  EXPECT_REFUSED(Cast(In({2}), DType::kInt8), "a graph holds only the float types, int64 and bool");
}

TEST_F(RefusalTest, Experts) {
  const Value x = In({2, 5, 4}), ids = Indices({2, 5, 2}), gates = In({2, 5, 2});
  const Value up = In({3, 1, 6, 4}), down = In({3, 4, 6});
  const auto silu = [](const std::vector<Value>& v) { return Unary("Silu", v[0]); };
  EXPECT_REFUSED(Experts(x, ids, gates, {down, down}, silu), "not [experts, 1 or 2, inner width");
  EXPECT_REFUSED(Experts(x, ids, gates, {up, In({3, 6, 4})}, silu), "the down weight is");
  EXPECT_REFUSED(Experts(x, ids, In({2, 5, 3}), {up, down}, silu), "the tensor of gates is");
  EXPECT_REFUSED(Experts(x, gates, gates, {up, down}, silu), "the tensor of ids is");
  EXPECT_REFUSED(Experts(x, Indices({2}), gates, {up, down}, silu), "not [batch, sequence");
  EXPECT_REFUSED(Experts(x, ids, gates, {up, down, In({3, 1, 6})}, silu), "both of their biases");
  const auto with = [&](const ExpertFunction& f) { return Experts(x, ids, gates, {up, down}, f); };
  EXPECT_REFUSED(with([&](const auto&) { return x; }), "made of its projections");
  EXPECT_REFUSED(with([](const auto& v) { return Reshape(v[0], {1}); }), "projections and scalars");
}

TEST_F(RefusalTest, Shapes) {
  const Value x = In({2, 6});
  EXPECT_REFUSED(Reshape(x, {5, 2}), "[2,6] and [5,2] differ in their number of elements");
  EXPECT_REFUSED(Reshape(x, {-2, -6}), "negative extent");
  EXPECT_REFUSED(Expand(x, {kHuge, 2, 6}), "too many elements");
  EXPECT_REFUSED(Expand(x, {4, 6}), "must broadcast to [4,6]");
  EXPECT_REFUSED(Transpose(x, {1, 1}), "[1,1] is not a permutation");
  EXPECT_REFUSED(Slice(x, 1, 2, 3, 2), "3 elements from 2 in steps of 2 do not fit an axis of 6");
  EXPECT_REFUSED(Slice(x, 1, 0, 3, kHuge), "do not fit");
  EXPECT_REFUSED(Slice(x, 1, 0, 3, 0), "the step must not be 0");
  EXPECT_REFUSED(Unslice(x, 1, 2, 7), "do not fit an axis of 7");
  EXPECT_REFUSED(Concat({x, In({3, 6})}, 1), "[3,6], but must be");
  EXPECT_REFUSED(Concat({}, 0), "at least one input");
  EXPECT_REFUSED(Split(x, 1, {2, 3}), "the sizes [2,3] do not add up");
  EXPECT_REFUSED(Split(x, 1, {7, -1}), "negative extent");
}

TEST_F(RefusalTest, Products) {
  const Value x = In({2, 3});
  EXPECT_REFUSED(MatMul(x, x), "cannot multiply [2,3] by [2,3]");
  EXPECT_REFUSED(MatMul(In({2, 3, 3}), In({4, 3, 3})), "'b' is both 2 and 4");
  EXPECT_REFUSED(Einsum("ij", {x}), "has no '->'");
  EXPECT_REFUSED(Einsum("...j->j", {x}), "'.' is not a letter");
  EXPECT_REFUSED(Einsum("ij->k", {x}), "'k' is no input's letter");
  EXPECT_REFUSED(Einsum("ij->ii", {x}), "the output has 'i' twice");
  EXPECT_REFUSED(Einsum("ij,jk->ik", {x}), "has 2 operands, not 1");
  EXPECT_REFUSED(Einsum("ijk->i", {x}), "must have 3 dimensions");
  EXPECT_REFUSED(Einsum("ii->i", {x}), "the two dimensions 'i' of [2,3] differ");
  const auto apply = [&](const char* equation) {
    builder_.Apply("MatMul", {x, x}, {{"equation", equation}});
  };
  EXPECT_REFUSED(apply("mk,nk->m"), "each letter must be in at least two places");
  EXPECT_REFUSED(apply("mk,kn->mn"), "differ in 'k'");
}

TEST_F(RefusalTest, ReductionsAndIndexing) {
  const Value x = In({2, 3});
  EXPECT_REFUSED(ReduceSum(x, {2}), "axis 2 is out of range");
  EXPECT_REFUSED(ReduceSum(x, {1, -1}), "must be distinct axes");
  EXPECT_REFUSED(ReduceMax(In({2}, DType::kBool), {0}), "a float type or int64");
  EXPECT_REFUSED(TopIndices(x, 1, 4), "cannot take 4 values");
  EXPECT_REFUSED(Gather(x, In({2}), 0), "must be of type int64");
  EXPECT_REFUSED(GatherElements(x, Indices({3, 1}), 1), "larger than the data [2,3] along axis 0");
  EXPECT_REFUSED(ScatterElements(x, Indices({2, 1}), x, 1), "the update tensor is");
  EXPECT_REFUSED(ScatterElements(x, Indices({2, 3}), x, 1, "mean"), "'mean' is not none, add");
}

TEST_F(RefusalTest, Windows) {
  const Value x = In({1, 4, 5});
  const Window plain = {{1}, {1}, {0}, {0}};
  EXPECT_REFUSED(Conv(x, In({2, 3, 1}), plain),
                 "the weight [2,3,1] does not suit the input [1,4,5]");
  EXPECT_REFUSED(Conv(x, In({3, 2, 1}), plain), "does not suit");
  EXPECT_REFUSED(Conv(x, In({2, 4, 6}), plain), "reaches over 6 elements");
  EXPECT_REFUSED(Conv(In({1, 4}), In({2, 4}), plain), "must have 3 to 5 dimensions");
  EXPECT_REFUSED(MaxPool(x, {2}, {{0}, {1}, {0}, {0}}), "strides is [0]");
  EXPECT_REFUSED(SumPool(x, {2}, {{1}, {1}, {-1}, {0}}), "pads_before is [-1]");
  EXPECT_REFUSED(SumPool(x, {2}, {{1}, {kHuge}, {0}, {0}}), "dilations is");
  EXPECT_REFUSED(ConvTranspose(x, In({4, 2, 3}), plain, 3, {7}), "4 channels do not make 3 groups");
  EXPECT_REFUSED(ConvTranspose(x, In({4, 2, 3}), plain, 1, {9}), "[1,4,7]");
}

TEST_F(RefusalTest, Layers) {
  const Value x = In({2, 5, 4, 6});
  EXPECT_REFUSED(LayerNorm(x, In({4}), {}, 1e-5), "the scale is");
  EXPECT_REFUSED(RmsNorm(x, In({6}), -1), "epsilon is -1");
  EXPECT_REFUSED(StatisticsOfBatch(In({4})), "2 or more dimensions");
  EXPECT_REFUSED(BatchNorm(x, In({4}), In({5}), StatisticsOfBatch(x), 1e-5, true), "input 1 is");
  EXPECT_REFUSED(Dropout(x, 1, 0), "the dropout rate is 1");
  EXPECT_REFUSED(Rotary(In({3}), In({3}), In({3})), "must be even");
  EXPECT_REFUSED(Rotary(x, In({1, 5, 1, 1}), x), "a table is");
  EXPECT_REFUSED(CrossEntropy(x, Indices({2, 5})), "must be int64[2,5,4]");
  EXPECT_REFUSED(CrossEntropy(x, Indices({2, 5, 4}), 1.5), "label smoothing is 1.5");
  for (const auto attention : {Attention, UnfusedAttention}) {
    EXPECT_REFUSED(attention(x, In({2, 5, 3, 6}), In({2, 5, 3, 6}), {}),
                   "4 query heads cannot share 3 key heads");
    EXPECT_REFUSED(attention(x, x, x, {.bias = In({3, 5})}), "must broadcast to [2,4,5,5]");
    EXPECT_REFUSED(attention(x, x, x, {.window = 9}), "need a causal mask");
    EXPECT_REFUSED(attention(x, x, x, {.document_starts = Indices({2, 5})}), "need a causal mask");
    EXPECT_REFUSED(attention(x, x, x, {.causal = true, .window = -1}), "the window is -1");
    const Value fewer = Slice(x, 1, 0, 3);
    EXPECT_REFUSED(attention(x, fewer, fewer, {.causal = true, .window = 2}),
                   "5 queries need as many keys, not 3");
    EXPECT_REFUSED(attention(x, x, x, {.causal = true, .document_starts = Indices({5})}),
                   "document starts is int64[5]");
    EXPECT_REFUSED(attention(x, x, x, {.cap = -2}), "the cap on the scores is -2");
    EXPECT_REFUSED(attention(x, x, x, {.sinks = In({3})}), "sinks is float32[3]");
  }
}

TEST_F(RefusalTest, Scans) {
  const Value keys = In({1, 5, 4, 8}), x = In({1, 5, 6}), states = In({1, 5, 2});
  const auto attend = [&](int64_t heads, int64_t decays) {
    return LinearAttention(keys, keys, In({1, 5, heads, 3}),
                           {In({1, 5, heads, decays}), In({1, 5, heads})});
  };
  EXPECT_REFUSED(attend(2, 1), "2 heads of values cannot share 4 of queries evenly");
  EXPECT_REFUSED(attend(6, 1), "6 heads of values cannot share 4 of queries evenly");
  EXPECT_REFUSED(attend(4, 3), "the tensor of decays is float32[1,5,4,3]");
  EXPECT_REFUSED(LinearAttention(keys, keys, keys, {}), "needs its decays and its rates");
  EXPECT_REFUSED(SelectiveScan(x, x, In({5, 2}), states, states), "exponents is float32[5,2]");
  EXPECT_REFUSED(CausalConv(x, In({6, 0})), "the weight has no taps");
  EXPECT_REFUSED(CausalConv(x, In({6, 4}), 0), "the dilation is 0");
  EXPECT_REFUSED(CausalConv(x, In({6, 4}), 1, Indices({1, 4})), "starts is int64[1,4]");
}

TEST_F(RefusalTest, ABackwardOperatorHasNoGradient) {
  EXPECT_REFUSED(InfoOf("ReluGrad").Gradient({}), "it has no gradient");
}

}  // namespace
}  // namespace partita
