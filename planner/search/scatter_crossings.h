#pragma once

#include "cost_model/cluster.h"
#include "program/plan/plan.h"

namespace partita {

// Where replicas of a tensor would each send all of it to another node, has each send a part,
// which the receivers gather over their own faster links, if that is quicker.
void ScatterCrossings(const StepGraph& step, const Cluster& cluster, Plan& plan);

}  // namespace partita
