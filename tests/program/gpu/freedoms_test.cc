#include <gmock/gmock.h>

#include <set>

#include "ops_info/ops/functions.h"
#include "program/lower/lowering.h"
#include "tests/training/placement.h"

namespace partita {
namespace {

using ::testing::ElementsAre;
using ::testing::IsEmpty;

// The kinds of kernel with this flag, in a layer whose attention may be replicated on two ranks.
std::set<std::string> Flagged(const char* flag, const LoweringOptions& options,
                              bool replicated = false) {
  GraphBuilder b;
  const Value x = MatMul(b.Input("x", DType::kFloat32, {4, 5, 2, 8}), b.Parameter("w", {8, 8}));
  b.Output(Attention(x, x, x, {.scale = 1}));
  const StepGraph step = MakeStepGraph(b.graph(), {.loss = {LossKind::kMse}});
  Placement placement = {{Mesh({2})}};
  if (replicated) placement.cuts = {{"Attention*"}};
  const std::vector<Program> programs =
      Lower(step, Place(step, placement), *FindPreset("h100"), options, {0});
  std::set<std::string> kinds;
  for (const Segment& segment : programs[0].segments) {
    for (const Step& one : segment.steps) {
      const auto* kernel = std::get_if<KernelStep>(&one.action);
      if (kernel == nullptr) continue;
      const std::string& op = kernel->call->op;
      const std::string kind = op.ends_with("MatMul")        ? "product"
                               : op.starts_with("Attention") ? "attention"
                                                             : op;
      if (kernel->call->attributes.Flag(flag)) kinds.insert(kind);
    }
  }
  return kinds;
}

TEST(Freedoms, OnlyWorkThatNoRankRepeatsMayVary) {
  EXPECT_THAT(Flagged("may_vary", {}), ElementsAre("attention", "product"));
  EXPECT_THAT(Flagged("may_vary", {}, /*replicated=*/true), ElementsAre("product"));
  EXPECT_THAT(Flagged("may_vary", {.deterministic = true}), IsEmpty());
}

TEST(Freedoms, Tf32IsOnRequest) {
  EXPECT_THAT(Flagged("tf32", {}), IsEmpty());
  EXPECT_THAT(Flagged("tf32", {.tf32 = true}), ElementsAre("attention", "product"));
}

}  // namespace
}  // namespace partita
