#pragma once

#include <string>

#include "api/job.h"
#include "planner/request.h"

namespace partita {

// For a job of which no plan fits: a sentence that says with how many devices, or with which one
// setting, a plan would. For each of those, a plan was lowered and found to fit. It tries no more
// once the search's time limit has passed again.
std::string WhatWouldFit(const Job& job, const PlanRequest& request);

}  // namespace partita
