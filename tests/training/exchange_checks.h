#pragma once

#include "api/planning.h"
#include "tests/io/scratch.h"
#include "tests/training/routed_model.h"
#include "tests/training/scenario.h"

namespace partita {

// Three steps of the routed model of this seed.
inline Scenario RoutedScenario(int seed, DType precision) {
  Scenario scenario([seed](GraphBuilder& builder) { BuildRoutedModel(builder, seed); });
  scenario.run.job.precision = precision;
  scenario.hyperparameters.learning_rate.peak = 0.3;
  scenario.steps = 3;
  return scenario;
}

inline Outcome TrainUnderRandomExchanges(Scenario scenario, int ranks, int seed,
                                         Offload offload = {}) {
  const Scratch scratch;
  const Job job = LoadJob(scenario.run.job, {.store_outputs = scenario.keep_outputs});
  const Cluster cluster = ChooseCluster({.cluster = "h100", .devices = ranks});
  Plan plan = RandomExchangePlan(job.step, cluster, seed);
  OffloadAll(job.step, offload, plan);
  scenario.run.planning.plan_file = scratch.Write("plan", PlanText(job, plan));
  return TrainOn(scenario, ranks);
}

}  // namespace partita
