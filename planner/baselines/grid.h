#pragma once

#include <string>
#include <vector>

#include "planner/request.h"
#include "planner/stage/restrictions.h"

namespace partita {

struct ExpertSizes {
  int ep = 1;
  int etp = 1;
};

// With the defaults of those that the grid leaves out.
ExpertSizes ExpertSizesOf(const Grid& grid);

// Why the experts' numbering of a stage's ranks does not go with the other. Empty if it does.
std::string ObstacleToMesh(const Grid& grid);

// The meshes of one stage of a grid. Factors' roles say what each axis splits: dp the batch, cp
// and ulysses the sequence, and tp a factor of the weights, or with `sp` the sequence between them.
// Which such factor is left to the search. Where tp does not divide the heads it also comes as two
// axes, which span neighbouring factors. Axes are divided further where ep or etp ends inside them.
// The grid must have no obstacle.
std::vector<MeshOption> GridMeshes(const StepGraph& step, const Grid& grid);

}  // namespace partita
