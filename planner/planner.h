#pragma once

#include "planner/request.h"
#include "planner/result.h"
#include "program/plan/plan.h"

namespace partita {

// Throws InputError for options that contradict each other or the model. Throws NoPlanFits only
// under `auto`: a named strategy is priced even where it does not fit.
PlanResult FindPlan(const PlanRequest& request);

// The prediction for a plan that is given.
PlanResult PredictPlan(const PlanRequest& request, Plan plan);

}  // namespace partita
