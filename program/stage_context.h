#pragma once

#include "cost_model/cluster.h"
#include "ops_info/step_graph.h"
#include "program/lowering_options.h"
#include "program/plan.h"
#include "program/program_builder.h"

namespace partita {

// What all parts of one rank's lowering work from.
struct StageContext {
  const StepGraph& step;
  const Plan& plan;
  const Cluster& cluster;
  const LoweringOptions& options;
  int stage_index = 0;
  int member = 0;
  ProgramBuilder& builder;

  const Stage& stage() const { return plan.devices.stages()[stage_index]; }
  const StageLayouts& layouts() const { return plan.layouts[stage_index]; }
};

}  // namespace partita
