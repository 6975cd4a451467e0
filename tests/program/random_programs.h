#pragma once

#include <vector>

#include "planner/planner.h"
#include "program/lower/lowering.h"
#include "tests/training/placement.h"
#include "tests/training/random_model.h"
#include "tests/training/routed_model.h"

namespace partita {

struct RandomPrograms {
  StepGraph step;
  Cluster cluster;
  std::vector<Program> programs;  // Of every rank.
};

// The seed draws the model, the plan, the optimizer, the kind of device and whether the step
// trains.
inline RandomPrograms LowerRandomPlan(int ranks, int seed, Offload offload = {}) {
  GraphBuilder builder;
  BuildRandomModel(builder, seed);
  const auto optimizer = static_cast<OptimizerKind>(seed / 3 % OptimizersByName().size());
  const StepGraph step =
      MakeStepGraph(builder.graph(), {.training = seed % 7 != 0, .optimizer = {optimizer}});
  Cluster cluster = *FindPreset(seed % 3 == 0 ? "cpu" : "h100");
  cluster.devices = ranks;
  SearchOptions options = RandomSearchOptions(ranks, seed);
  options.offload = offload;
  const Plan plan = FindPlan({step, cluster, step.batch, {}, options}).plan;
  return {step, cluster, Lower(step, plan, cluster, {}, RankRange(ranks))};
}

// The same for a model whose tokens travel.
inline RandomPrograms LowerRandomExchanges(int ranks, int seed, Offload offload = {}) {
  GraphBuilder builder;
  BuildRoutedModel(builder, seed);
  const StepGraph step = MakeStepGraph(builder.graph(), {.training = seed % 9 != 0});
  Cluster cluster = *FindPreset(seed % 3 == 0 ? "cpu" : "h100");
  cluster.devices = ranks;
  Plan plan = RandomExchangePlan(step, cluster, seed);
  OffloadAll(step, offload, plan);
  return {step, cluster, Lower(step, plan, cluster, {}, RankRange(ranks))};
}

}  // namespace partita
