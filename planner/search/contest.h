#pragma once

#include "planner/request.h"
#include "planner/result.h"

namespace partita {

// The plan for `auto`. The search's best few and the baselines are lowered and simulated,
// and the fastest that fits wins, so it is never predicted behind a baseline. Takes two threads.
PlanResult HoldContest(const PlanRequest& request);

}  // namespace partita
