#include "cost_model/resharding.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "ops_info/step/strategy.h"

namespace partita {
namespace {

using ::testing::ElementsAre;

class Paths : public ::testing::Test {
 protected:
  Layout Parse(const std::string& text) const {
    return ParseLayout(text, mesh_, {"0", "1", "2"}, "x");
  }

  std::vector<MoveKind> Kinds(const std::string& from, const std::string& to) {
    std::vector<MoveKind> kinds;
    for (const Move& move : resharder_.Path(type_, Parse(from), Parse(to)))
      kinds.push_back(move.kind);
    return kinds;
  }

  const Cluster cluster_ = *FindPreset("cpu");
  const Mesh mesh_{{2, 2}};
  const FactoredType type_ = FactoredType::Of({DType::kFloat32, {64, 64, 64}});
  Resharder resharder_{cluster_, MeshLinks::Of(cluster_, {RankRange(4), mesh_}), 0};
};

TEST_F(Paths, TakeTheOneMoveThatServes) {
  EXPECT_THAT(Kinds("(0 1)", "(0 1)"), ElementsAre());
  EXPECT_THAT(Kinds("(0 -)", "(0 1)"), ElementsAre(MoveKind::kSlice));
  EXPECT_THAT(Kinds("(0 1)", "(0 -)"), ElementsAre(MoveKind::kAllGather));
  EXPECT_THAT(Kinds("(0 1)", "(0 2)"), ElementsAre(MoveKind::kAllToAll));
  EXPECT_THAT(Kinds("(0 +)", "(0 1)"), ElementsAre(MoveKind::kReduceScatter));
  EXPECT_THAT(Kinds("(0 +)", "(0 -)"), ElementsAre(MoveKind::kAllReduce));
  EXPECT_THAT(Kinds("(0 1)", "(1 0)"), ElementsAre(MoveKind::kPermute));
  EXPECT_THAT(Kinds("(0 -)", "(0 +)"), ElementsAre(MoveKind::kToPartial));
}

TEST_F(Paths, NeverHoldMoreThanTheirLargerEnd) {
  const std::vector<int> uses = {Layout::kPartial, Layout::kReplicated, 0, 1, 2};
  const std::vector<Layout> layouts = CombineUses({uses, uses});
  const std::vector<double> table = resharder_.Seconds(type_, layouts, layouts);
  auto listed = table.begin();
  const auto bytes = [&](Layout layout) { return LocalBytes(type_, layout, resharder_.site()); };
  for (const Layout from : layouts) {
    for (const Layout to : layouts) {
      SCOPED_TRACE(ToString(from, mesh_) + " to " + ToString(to, mesh_));
      Layout at = from;
      double seconds = 0;
      for (const Move& move : resharder_.Path(type_, from, to)) {
        EXPECT_EQ(move.from, std::exchange(at, move.to));
        EXPECT_LE(bytes(at), std::max(bytes(from), bytes(to)));
        seconds += resharder_.Seconds(type_, move);
      }
      EXPECT_EQ(at, to);
      EXPECT_NEAR(resharder_.Seconds(type_, from, to), seconds, 1e-12);
      EXPECT_NEAR(*listed++, seconds, 1e-12);
    }
  }
}

}  // namespace
}  // namespace partita
