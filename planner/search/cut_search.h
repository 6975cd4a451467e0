#pragma once

#include <vector>

#include "planner/search/pipeline.h"

namespace partita {

struct CutResult {
  std::vector<OperatorId> bounds;  // Empty if none is within the threshold.
  double seconds = kInfeasible;
  double bound = kInfeasible;  // No cuts give a lower table cost.
};

// The cuts, into one chunk for each stage, with the least table cost. It bisects on that cost: a
// dynamic programme over the cut points says how far each stage can reach within it.
CutResult FindCuts(SearchSpace& space, PipelineSolver& solver, int stages, double threshold);

// Cuts that even out the outline's chunks by their least compute, on its stages' devices. Throws
// InputError if the graph cannot be cut so often.
std::vector<OperatorId> BalancedCuts(SearchSpace& space, const Outline& outline);

// Cuts that give each chunk an equal share of the repeated layers, as Megatron does. With fewer
// layers than chunks, balanced ones.
std::vector<OperatorId> LayerCuts(SearchSpace& space, const Outline& outline);

}  // namespace partita
