#pragma once

#include <string>

#include "api/planning.h"
#include "program/plan/slices.h"
#include "tests/io/scratch.h"
#include "tests/training/scenario.h"

namespace partita {

// Two layers with biases, a gate, a weight that is computed, and dropout both on the residual
// stream and inside the branch.
inline void BuildDecoder(GraphBuilder& b, int64_t sequence, int64_t width = 8,
                         int64_t hidden = 14) {
  constexpr int64_t kRows = 4, kHeads = 2, kWords = 11;
  const Value table = b.Parameter("table", {kWords, width});
  Value x = Gather(table, b.Input("ids", DType::kInt64, {kRows, sequence}), 0);
  for (int layer = 0; layer < 2; ++layer) {
    const auto named = [&](const char* part) { return fmt::format("layer{}.{}", layer, part); };
    const Value normed = RmsNorm(x, b.Parameter(named("norm1"), {width}), 0.1);
    const auto heads = [&](const char* part) {
      return Reshape(Dense(normed, named(part), width), {kRows, sequence, kHeads, width / kHeads});
    };
    const Value q = heads("q"), k = heads("k"), v = heads("v");
    const Value mixed = Reshape(Attention(q, k, v, {.causal = true}), x.shape());
    x = x + Dropout(Dense(mixed, named("out"), width), 0.2, 2 * layer);
    const Value again = RmsNorm(x, Unary("Exp", b.Parameter(named("norm2"), {width})), 0.1);
    const Value gate = Unary("Gelu", Dense(again, named("gate"), hidden));
    const Value inner = Unary("Tanh", gate * Dense(again, named("up"), hidden));
    x = x + Dense(Dropout(inner, 0.2, 2 * layer + 1), named("down"), width);
  }
  b.Output(MatMul(x, Transpose(table, {1, 0})));
}

inline Scenario DecoderScenario(int64_t sequence, DType precision) {
  Scenario scenario([sequence](GraphBuilder& builder) { BuildDecoder(builder, sequence); });
  scenario.run.job.precision = precision;
  scenario.hyperparameters.learning_rate.peak = 0.05;
  scenario.steps = 2;
  return scenario;
}

// Under a plan for H100s, in which each block has so many slices. Every stage must cut something.
inline Outcome TrainInSlices(Scenario scenario, int ranks, const std::string& strategy,
                             int slices) {
  const Scratch scratch;
  PlanningOptions planning = scenario.run.planning;
  planning.cluster = "h100";
  planning.devices = ranks;
  planning.search.strategy = ParseStrategy(strategy);
  const Job job = LoadJob(scenario.run.job, {.store_outputs = scenario.keep_outputs});
  Plan plan = PlanJob(job, planning, ChooseCluster(planning)).plan;
  for (int stage = 0; stage < std::ssize(plan.layouts); ++stage) {
    SliceBlocks(job.step, stage, slices, plan);
    EXPECT_FALSE(FindSlices(job.step, plan, stage).slicings.empty()) << strategy;
  }
  scenario.run.planning = {.cluster = "h100"};
  scenario.run.planning.plan_file = scratch.Write("plan", PlanText(job, plan));
  return TrainOn(scenario, ranks);
}

}  // namespace partita
