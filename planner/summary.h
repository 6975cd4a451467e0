#pragma once

#include <string>

#include "planner/planner.h"

namespace partita {

// The plan for people: the step's time and memory, each stage, what the blocks split, and the
// baselines. Repeated blocks print once.
std::string Summarize(const PlanRequest& request, const PlanResult& result);

// For the operators that match a glob: every strategy on their stage's ranks, with its costs.
// Throws InputError if none matches.
std::string Explain(const PlanRequest& request, const Plan& plan, const std::string& pattern);

// Such as "12.3 ms".
std::string FormatSeconds(double seconds);

// The FLOPs of the matrix products in one step, without recomputation.
double ProductFlops(const StepGraph& step);

}  // namespace partita
