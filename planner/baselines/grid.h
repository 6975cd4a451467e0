#pragma once

#include <vector>

#include "planner/request.h"
#include "planner/stage/restrictions.h"

namespace partita {

// The meshes of one stage of a grid. Factors' roles say what each axis splits: dp the batch, cp
// the sequence, and tp a factor of the weights, or with `sp` the sequence between them. Which such
// factor is left to the search. Where tp does not divide the heads it also comes as two axes, which
// span neighbouring factors.
std::vector<MeshOption> GridMeshes(const StepGraph& step, const Grid& grid);

}  // namespace partita
