#pragma once

#include <vector>

#include "cost_model/cluster.h"
#include "ops_info/step/step_graph.h"
#include "program/program.h"

namespace partita {

// Where a pass would wait for traffic, it runs kernels that do not need it: those of another slice
// of the sequence, or weights' gradients. Only the steps of `overlapping` operators move, and only
// a few blocks far. Launches keep their order, so each rank may decide for itself. Nothing moves
// on a cluster that cannot overlap.
void HideTraffic(const StepGraph& step, const std::vector<bool>& overlapping,
                 const Cluster& cluster, Program& program);

}  // namespace partita
