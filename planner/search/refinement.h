#pragma once

#include <vector>

#include "planner/stage/restrictions.h"
#include "program/plan/plan.h"

namespace partita {

// Meshes of three axes near a stage's mesh of two. One axis is divided in two, and one of its
// halves is searched afresh, while the other two axes keep the uses that the plan gave them.
std::vector<MeshOption> FinerMeshes(const StepGraph& step, const Plan& plan, int stage);

}  // namespace partita
