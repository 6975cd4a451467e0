#pragma once

#include <vector>

#include "cost_model/cluster.h"
#include "ops_info/step/step_graph.h"
#include "program/lower/lowering_options.h"
#include "program/plan/plan.h"
#include "program/program.h"

namespace partita {

// The programs of these ranks under a legal plan. The cluster decides which way a tensor is
// resharded and whether traffic overlaps compute, so all ranks must lower with the same one.
std::vector<Program> Lower(const StepGraph& step, const Plan& plan, const Cluster& cluster,
                           const LoweringOptions& options, const std::vector<int>& ranks);

}  // namespace partita
