#pragma once

#include <vector>

#include "planner/request.h"

namespace partita {

// The grids with their experts spread as people first try: over a node, or over as many more ranks
// as leave room for activations. One in which no ep has room for the weights is left out.
std::vector<Grid> WithExpertsSpread(const PlanRequest& request, const std::vector<Grid>& grids);

// The grid with the next wider and narrower ep, with a part of ep or all of it given to the inner
// width, and with its overlap the other way.
std::vector<Grid> ExpertVariantsOf(const PlanRequest& request, const Grid& grid);

}  // namespace partita
