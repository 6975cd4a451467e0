#pragma once

#include <vector>

#include "planner/baselines/grid_search.h"

namespace partita {

struct SolvedBaseline {
  StrategyName name;
  GridResult result;
  bool shown = true;  // Among the summary's baselines.
};

// What people plan by hand, lowered and simulated: `data`, `fsdp`, and the grids that the tables
// like best. None under pins.
std::vector<SolvedBaseline> PlanBaselines(SearchSpace& space);

}  // namespace partita
