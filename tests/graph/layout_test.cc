#include "graph/layout.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "tests/support/refusal.h"

namespace partita {
namespace {

using ::testing::ElementsAre;

Shape SizesOver(const FactoredType& type, Layout layout, const Mesh& mesh, int64_t rows = 0) {
  Shape sizes;
  for (int member = 0; member < mesh.size(); ++member) {
    const Site site{mesh, member, rows};
    sizes.push_back(NumElements(ShardOf(type, layout, site).LocalShape()));
    EXPECT_EQ(LocalBytes(type, layout, site), sizes.back() * SizeOf(type.dtype));
  }
  return sizes;
}

TEST(Layout, SplitsFactorsAndNotFlatDimensions) {
  const FactoredType reshaped{DType::kFloat32, 1, {{7, 0}, {16, 0}}};
  EXPECT_THAT(SizesOver(reshaped, Layout().With(0, 0), Mesh({4})), ElementsAre(32, 32, 32, 16));
}

TEST(Layout, ShardsMayBeUnevenOrEmpty) {
  const Layout split = Layout().With(0, 0);
  EXPECT_THAT(SizesOver(FactoredType::Of({DType::kFloat32, {50257}}), split, Mesh({4})),
              ElementsAre(12565, 12564, 12564, 12564));
  EXPECT_THAT(SizesOver(FactoredType::Of({DType::kFloat32, {3}}), split, Mesh({4})),
              ElementsAre(1, 1, 1, 0));
}

TEST(Layout, AnInnerFactorGivesAStridedShard) {
  const FactoredType type{DType::kFloat32, 1, {{3, 0}, {4, 0}}};
  const Mesh mesh({2});
  EXPECT_THAT(ShardOf(type, Layout().With(0, 1), {mesh, 1}).GlobalIndices(0),
              ElementsAre(2, 3, 6, 7, 10, 11));
}

TEST(Layout, AxesOnOneFactorHaveAnOrder) {
  const FactoredType type = FactoredType::Of({DType::kFloat32, {8}});
  const Mesh mesh({2, 2});
  EXPECT_EQ(ShardOf(type, Layout().With(0, 0).With(1, 0), {mesh, 1}).Begin(0), 2);
  EXPECT_EQ(ShardOf(type, Layout().With(1, 0).With(0, 0), {mesh, 1}).Begin(0), 4);
}

TEST(Layout, AMicrobatchSplitsTheBatchInTime) {
  const FactoredType type{DType::kFloat32, 1, {{8, 0, Role::kBatch}, {4, 0}}};
  const Mesh mesh({2});
  EXPECT_THAT(SizesOver(type, Layout().With(0, 0), mesh, 3), ElementsAre(8, 4));
  EXPECT_EQ(ShardOf(type, Layout().With(0, 0), {mesh, 1, 3}).AtRow(3).Begin(0), 20);
}

TEST(Layout, PrintsAndParses) {
  const Mesh mesh({2, 2, 2, 2});
  const Layout layout = Layout().With(2, 1).With(0, 1).With(1, Layout::kPartial);
  EXPECT_EQ(ToString(layout, mesh, {"m", "n"}), "(n' + n -)");
  EXPECT_EQ(ParseLayout("(n' + n -)", mesh, {"m", "n"}, "x"), layout);
  EXPECT_REFUSED(ParseLayout("(k + n -)", mesh, {"m", "n"}, "x"), "one of -, +, m, n");
  EXPECT_REFUSED(ParseLayout("(m)", mesh, {"m", "n"}, "x"), "each of 4 axes");
}

TEST(Mesh, ListsEveryShape) {
  EXPECT_THAT(MeshesOf(12, 2), ElementsAre(Mesh({6, 2}), Mesh({4, 3}), Mesh({3, 4}), Mesh({2, 6})));
  EXPECT_THAT(MeshesOf(7, 1), ElementsAre(Mesh({7})));
  EXPECT_THAT(MeshesOf(7, 2), ElementsAre());
  EXPECT_THAT(MeshesOf(1, 0), ElementsAre(Mesh()));
}

}  // namespace
}  // namespace partita
