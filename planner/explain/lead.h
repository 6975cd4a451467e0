#pragma once

#include <optional>
#include <string>
#include <vector>

#include "planner/request.h"
#include "planner/result.h"

namespace partita {

// Where a plan gains on a grid.
struct Lead {
  std::string grid;
  double ratio = 1;  // Of the grid's step to the plan's.
  // For the compute, the exposed traffic and the bubble of the busiest stages, where they differ:
  // by how much, and how the two plans differ in what bears on that. The largest gain is first.
  std::vector<std::string> reasons;
};

// For a model with routed experts, whose plan is ahead of the best grid that fits.
std::optional<Lead> LeadOverBestGrid(const PlanRequest& request, const PlanResult& result);

}  // namespace partita
