// The search's table costs and bounds, held against brute force and against HiGHS.

#include <gtest/gtest.h>

#include <algorithm>
#include <functional>

#include "ops_info/ops/functions.h"
#include "planner/search/auto_search.h"
#include "tests/planner/models.h"
#include "tests/planner/oracles.h"

namespace partita {
namespace {

using Oracle = std::function<double(const CostGraph&, const CostGraph&, double)>;

double ByBruteForce(const CostGraph& seconds, const CostGraph& bytes, double limit) {
  return BruteForce(seconds, bytes, limit);
}

double BestStage(SearchSpace& space, const Outline& outline, int stage, OperatorRange range,
                 const Oracle& oracle) {
  PipelineSolver solver(space, outline);
  double best = kInfeasible;
  for (int mesh = 0; mesh < std::ssize(outline.stages[stage].meshes); ++mesh) {
    const StageSolver::Flat flat =
        solver.SolverFor(stage, mesh).Flatten(*space.stages().Place({range}).shape);
    best = std::min(best, oracle(flat.seconds, flat.bytes, solver.LoadOf(stage).memory_limit));
  }
  return best + solver.CutSeconds(stage, range.first) + solver.CutSeconds(stage, range.last);
}

// Every way to cut the operators from `first` on into the stages from `stage` on.
double BestCuts(SearchSpace& space, const Outline& outline, int stage, OperatorId first,
                const Oracle& oracle) {
  const OperatorId end = space.step().operators.size();
  if (stage + 1 == std::ssize(outline.stages))
    return BestStage(space, outline, stage, {first, end}, oracle);
  double best = kInfeasible;
  for (const OperatorId last : space.CutPoints(outline.stages.size())) {
    if (last <= first || last == end) continue;
    const double own = BestStage(space, outline, stage, {first, last}, oracle);
    if (own < best)
      best = std::min(best, std::max(own, BestCuts(space, outline, stage + 1, last, oracle)));
  }
  return best;
}

double BestOfAll(const PlanRequest& request, const std::vector<std::vector<int>>& divisions,
                 const Oracle& oracle) {
  SearchSpace space(request);
  double best = kInfeasible;
  for (const std::vector<int>& sizes : divisions) {
    for (const int microbatches : MicrobatchCounts(request)) {
      Outline outline = RoundRobin(sizes, 1, microbatches, *request.options.schedule);
      for (Outline::Group& group : outline.stages)
        group.meshes = space.FreeMeshes(group.ranks.size());
      best = std::min(best, BestCuts(space, outline, 0, 0, oracle));
    }
  }
  return best;
}

Shortlist Search(const PlanRequest& request) {
  SearchSpace space(request);
  return SearchAll(space);
}

// Returns the table's bytes on the fullest stage, or 0 if nothing fits.
double ExpectExact(const PlanRequest& request, const std::vector<std::vector<int>>& divisions) {
  const double optimum = BestOfAll(request, divisions, ByBruteForce);
  const Shortlist found = Search(request);
  EXPECT_EQ(found.candidates.empty(), optimum == kInfeasible);
  if (found.candidates.empty()) return 0;
  EXPECT_NEAR(found.candidates[0].solved.seconds, optimum, 1e-8 * optimum);
  EXPECT_NEAR(found.bound, optimum, 1e-8 * optimum);
  return std::ranges::max(found.candidates[0].solved.bytes);
}

// Each limit rules out the optimum before it, until nothing fits.
void ExpectExactUnderFallingLimits(PlanRequest request,
                                   const std::vector<std::vector<int>>& divisions) {
  request.options.schedule = ScheduleKind::k1F1B;
  int limits = 0;
  for (double bytes = ExpectExact(request, divisions); bytes > 0 && limits < 4; ++limits) {
    request.options.memory_limit = bytes * 0.93;
    SCOPED_TRACE(*request.options.memory_limit);
    bytes = ExpectExact(request, divisions);
  }
  EXPECT_GE(limits, 2) << "no limit left a plan, so none was tested";
}

TEST(Optimum, OfAChainEqualsBruteForceOverCutsStrategiesAndRecomputation) {
  const StepGraph step = Perceptron(4096, {64, 256, 32});
  PlanRequest request = RequestFor(step, "cpu", 3);
  request.options.microbatches = 4;
  ExpectExactUnderFallingLimits(request, {{3}, {2, 1}, {1, 2}, {1, 1, 1}});
}

TEST(Optimum, OverMeshesOfTwoAxesEqualsBruteForce) {
  GraphBuilder builder;
  const Value x = builder.Input("x", DType::kFloat32, {2, 1 << 22});
  const StepGraph step = StepOf(builder, ReduceSum(Dense(x, "only", 2), {0, 1}), LossKind::kModel);
  PlanRequest request = RequestFor(step, "cpu", 4);
  request.options.stages = 1;
  request.options.schedule = ScheduleKind::k1F1B;
  while (const int64_t bytes = ExpectExact(request, {{4}}))
    request.options.memory_limit = 0.9 * bytes;
  EXPECT_TRUE(request.options.memory_limit);
}

TEST(Optimum, OfAPipelineOverMeshesAndMicrobatchesAgreesWithHighs) {
  const StepGraph step = Perceptron(2, {2048, 2048, 2048});
  PlanRequest request = RequestFor(step, "cpu", 8);
  request.options.stages = 2;
  request.options.interleave = 1;
  request.options.schedule = ScheduleKind::k1F1B;
  request.options.recompute = RecomputePolicy::kNone;
  request.options.memory_limit = 1e9;
  const double optimum = BestOfAll(request, {{4, 4}}, SolveWithHighs);
  const Shortlist found = Search(request);
  EXPECT_NEAR(found.bound, optimum, 1e-6 * optimum);
  EXPECT_NEAR(found.candidates[0].solved.seconds, optimum, 1e-6 * optimum);
}

TEST(Optimum, OfAChainEqualsBruteForceOverMicrobatches) {
  const StepGraph step = Perceptron(4, {700, 500, 600});
  PlanRequest request = RequestFor(step, "cpu", 2);
  request.options.schedule = ScheduleKind::kZeroBubble;
  EXPECT_GT(ExpectExact(request, {{2}, {1, 1}}), 0);
}

TEST(Optimum, OfADiamondEqualsBruteForce) {
  GraphBuilder builder;
  const Value x = Unary("Gelu", Dense(builder.Input("x", DType::kFloat32, {512, 64}), "stem", 128));
  const StepGraph step = StepOf(builder, Unary("Sin", x) * Softmax(x, 1), LossKind::kMse);
  PlanRequest request = RequestFor(step, "cpu", 2);
  request.options.microbatches = 2;
  ExpectExactUnderFallingLimits(request, {{2}, {1, 1}});
}

TEST(Optimum, OfATriangleWithATiedWeightEqualsBruteForce) {
  GraphBuilder builder;
  const Value weight = builder.Parameter("tied", {96, 96});
  const Value x = MatMul(builder.Input("x", DType::kFloat32, {256, 96}), weight);
  const StepGraph step = StepOf(builder, x + MatMul(x, weight), LossKind::kMse);
  PlanRequest request = RequestFor(step, "cpu", 2);
  request.options.microbatches = 2;
  ExpectExactUnderFallingLimits(request, {{2}, {1, 1}});
}

TEST(Optimum, OfATransformerAndItsBoundAgreeWithHighs) {
  const StepGraph step = Transformer({.layers = 3, .batch = 8, .sequence = 512, .width = 1024});
  PlanRequest request = RequestFor(step, "a100-40gb", 2);
  request.cluster.device.reserved_bytes = request.cluster.device.communicator_bytes = 0;
  request.options = {.stages = 1,
                     .microbatches = 1,
                     .schedule = ScheduleKind::k1F1B,
                     .memory_limit = 1e12,
                     .time_limit_seconds = 1e6,
                     .offload = Offload()};
  const Shortlist free = Search(request);
  const double optimum = BestOfAll(request, {{2}}, SolveWithHighs);
  EXPECT_NEAR(free.candidates[0].solved.seconds, optimum, 1e-6 * optimum);
  EXPECT_NEAR(free.bound, optimum, 1e-6 * optimum);

  request.options.memory_limit = 0.75 * free.candidates[0].solved.bytes[0];
  const Shortlist tight = Search(request);
  const double tight_optimum = BestOfAll(request, {{2}}, SolveWithHighs);
  EXPECT_GT(tight_optimum, optimum);
  EXPECT_LE(tight.bound, tight_optimum * (1 + 1e-6));
  EXPECT_GE(tight.candidates[0].solved.seconds, tight_optimum * (1 - 1e-6));
  EXPECT_LE(tight.candidates[0].solved.seconds, tight_optimum * 1.02);
}

TEST(Optimum, OfALargeGraphsCutsIsWithinTheBisectionsTolerance) {
  const StepGraph step =
      Transformer({.layers = 3, .batch = 8, .sequence = 512, .width = 1024, .vocabulary = 8192});
  PlanRequest request = RequestFor(step, "a100-40gb", 3);
  request.options = {.stages = 3,
                     .microbatches = 8,
                     .schedule = ScheduleKind::k1F1B,
                     .interleave = 1,
                     .recompute = RecomputePolicy::kNone,
                     .time_limit_seconds = 1e6};
  ASSERT_FALSE(SearchSpace(request).IsSmall());
  const double optimum = BestOfAll(request, {{1, 1, 1}}, ByBruteForce);
  const Shortlist found = Search(request);
  EXPECT_LE(found.bound, optimum * (1 + 1e-9));
  EXPECT_GE(found.bound, optimum * 0.99);
  EXPECT_NEAR(found.candidates[0].solved.seconds, optimum, 0.003 * optimum);
}

}  // namespace
}  // namespace partita
