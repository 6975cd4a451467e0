#pragma once

#include <string>
#include <vector>

#include "planner/request.h"
#include "program/plan/plan.h"

namespace partita {

// For people: what runs over slices of the sequence on a stage, and why. Empty if nothing does, and
// no tensor-parallel traffic is hidden.
std::vector<std::string> DescribeSlices(const PlanRequest& request, const Plan& plan, int stage);

}  // namespace partita
