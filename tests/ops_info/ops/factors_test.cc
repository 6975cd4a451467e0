// The factors, work and traits of particular operators, worked out on paper.

#include <gtest/gtest.h>

#include "ops_info/op_info.h"
#include "ops_info/ops/functions.h"

namespace partita {
namespace {

class FactorsTest : public testing::Test {
 protected:
  Value In(Shape shape, DType dtype = DType::kFloat32) {
    return builder_.Input(std::to_string(builder_.graph().tensors.size()), dtype, std::move(shape));
  }

  // The Conv between the builder's two Transposes.
  Value GroupedConv() {
    const Value y = Conv(In({2, 4, 5, 5}), In({6, 2, 3, 3}), same_);
    return builder_.ValueOf(builder_.graph().nodes[y.tensor().producer].inputs[0]);
  }

  const OpInfo& Info(Value y) { return InfoOf(builder_.graph().nodes[y.tensor().producer].op); }
  OpTypes Types(Value y) {
    return TypesOf(builder_.graph(), builder_.graph().nodes[y.tensor().producer]);
  }
  std::string FactorsOf(Value y) { return ToString(Info(y).Factors(Types(y))); }
  Work WorkOf(Value y) { return Info(y).WorkOf(Types(y)); }

  GraphBuilder builder_;
  const Window same_ = {{1, 1}, {1, 1}, {1, 1}, {1, 1}};
};

TEST_F(FactorsTest, ABroadcastDimensionHasNone) {
  EXPECT_EQ(FactorsOf(In({4, 1, 8}) + In({5, 8})), "(d0 _ d2),(d1 d2) -> (d0 d1 d2)");
  EXPECT_EQ(FactorsOf(Expand(In({1, 3}), {2, 4, 3})), "(_ d2) -> (d0 d1 d2)");
  EXPECT_EQ(FactorsOf(MatMul(In({2, 3, 4}), In({1, 4, 5}))), "(b m k),(k n) -> (b m n)");
}

TEST_F(FactorsTest, ReshapeRefinesBothShapes) {
  EXPECT_EQ(FactorsOf(Reshape(In({7, 16}), {112})), "(f0 f1) -> (f0*f1)");
  EXPECT_EQ(FactorsOf(Reshape(In({8, 4}), {2, 1, 16})), "(f0*f1 f2) -> (f0 _ f1*f2)");
  EXPECT_EQ(FactorsOf(Reshape(In({6, 4}), {4, 6})), "(f0*f1! f4!) -> (f0*f2! f3!)");
  EXPECT_EQ(FactorsOf(Reshape(In({3, 2, 5}), {2, 3, 5})), "(f0! f3! f4) -> (f1! f2! f4)");
}

TEST_F(FactorsTest, EqualPartsShareASplittableFactor) {
  EXPECT_EQ(FactorsOf(Split(In({2, 12}), 1, {6, 6})[0]), "(d0 parts!*d1) -> (d0 d1),(d0 d1)");
  EXPECT_EQ(FactorsOf(Split(In({2, 12}), 1, {4, 8})[0]), "(d0 d1!) -> (d0 part0!),(d0 part1!)");
  EXPECT_EQ(FactorsOf(Slice(In({2, 12}), 1, 4, 4)), "(d0 parts!*d1) -> (d0 d1)");
  EXPECT_EQ(FactorsOf(Slice(In({2, 12}), 1, 3, 4)), "(d0 all!) -> (d0 d1!)");
}

TEST_F(FactorsTest, GroupsAreProducts) {
  EXPECT_EQ(FactorsOf(GroupedConv()), "(n x0! x1! g*c),(g*o c k0! k1!) -> (n y0! y1! g*o)");
  EXPECT_EQ(FactorsOf(Attention(In({2, 5, 8, 4}), In({2, 5, 2, 4}), In({2, 5, 2, 4}), {})),
            "(b q h*g d!),(b k! h d!),(b k! h e!) -> (b q h*g e!),(b q h*g)");
}

TEST_F(FactorsTest, AnEmbeddingSplitsItsRowsAndReadsOnlyThosePicked) {
  const Value y = Gather(In({1000, 8}), In({2, 3}, DType::kInt64), 0);
  EXPECT_EQ(FactorsOf(y), "(d0 d1),(i0 i1) -> (i0 i1 d1)");
  EXPECT_EQ(WorkOf(y).bytes, 2 * 6 * 8 * 4 + 6 * 8);
  EXPECT_EQ(Info(y).IndexLimit(Types(y), 1), 1000);
  EXPECT_EQ(Info(y).IndexLimit(Types(y), 0), std::nullopt);
}

TEST_F(FactorsTest, WorkCountsEachMultiplyAndAdd) {
  const Work product = WorkOf(MatMul(In({2, 3, 4}), In({4, 5})));
  EXPECT_EQ(product.flops, 2 * 6 * 4 * 5);
  EXPECT_EQ(product.bytes, 4 * (24 + 20 + 30));
  EXPECT_EQ(product.products->m, 6);
  EXPECT_EQ(WorkOf(GroupedConv()).flops, 2 * (2 * 6 * 25) * 18);
  const Value x = In({2, 16, 3, 8});
  EXPECT_EQ(WorkOf(Attention(x, x, x, {})).flops, 4 * 2 * 3 * 16 * 16 * 8);
  EXPECT_EQ(WorkOf(Attention(x, x, x, {.causal = true})).flops, 2 * 2 * 3 * 16 * 16 * 8);
  EXPECT_EQ(WorkOf(Reshape(x, {32, 24})).bytes, 0);
}

TEST_F(FactorsTest, FunctionsThatChangeNothingAddNoNode) {
  const Value x = In({2, 3});
  for (const Value& y :
       {Reshape(x, {2, 3}), Transpose(x, {0, -1}), Expand(x, {2, 3}), Slice(x, 1, 0, 3),
        Unslice(x, 1, 0, 3), Concat({In({0, 3}), x}, 0), Split(x, 0, {2})[0],
        Cast(x, DType::kFloat32), ReduceMean(x, {}), SumToShape(x, {2, 3}), Dropout(x, 0, 1)}) {
    EXPECT_EQ(y.id(), x.id());
  }
  EXPECT_TRUE(builder_.graph().nodes.empty());
}

}  // namespace
}  // namespace partita
