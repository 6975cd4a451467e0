#pragma once

// The tables are least true of plans that offload, and baselines do not offload. So a leader of the
// contest that uses the host gets rivals of its own.

#include <vector>

#include "planner/search/candidate.h"

namespace partita {

// The stages, cuts and micro-batches of a baseline's plan, with all else open again.
Outline BaselineOutline(const PlanRequest& request, const StrategyName& name, const Plan& plan);

// None unless the leader fits, and offloads unasked. `grids` are the baselines' outlines, and
// `grid_space` has their tables.
std::vector<Assessment> RivalsOnHost(SearchSpace& space, SearchSpace& grid_space,
                                     const Assessment& leader, const std::vector<Outline>& grids);

}  // namespace partita
