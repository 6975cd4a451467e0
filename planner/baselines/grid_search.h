#pragma once

#include <vector>

#include "planner/search/candidate.h"

namespace partita {

// The grid that a named strategy stands for on this request's ranks. Throws InputError if it does
// not agree with them, or with the model.
Grid GridOf(const PlanRequest& request, const StrategyName& name);

// A grid's candidates within the threshold, one for each micro-batch count, the best first.
std::vector<Candidate> SolveGrid(SearchSpace& space, const Grid& grid, double threshold);

struct GridResult {
  Assessment assessment;
  double table_seconds = kInfeasible;  // Of the best that fits by the tables.
};

// The best plan of a grid that fits. If none does, the fastest, regardless of memory.
GridResult PlanGrid(SearchSpace& space, const Grid& grid);

// The grids that people try by hand: tensor parallelism inside a node, with sequence
// parallelism and a sharded optimizer.
std::vector<Grid> BaselineGrids(const SearchSpace& space);

}  // namespace partita
