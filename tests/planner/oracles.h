#pragma once

// Two ways to find an optimum that share nothing with the planner's own. Each gives the least of
// `seconds` among the assignments whose `bytes`, a graph of the same scopes, are within `limit`.

#include "planner/solver/elimination.h"

namespace partita {

// Tries every assignment, leaving one only when its part so far is already too slow or too large.
double BruteForce(const CostGraph& seconds, const CostGraph& bytes, double limit);
double BruteForce(const CostGraph& seconds);

// Solves an integer programme with the HiGHS program that the variable HIGHS names.
double SolveWithHighs(const CostGraph& seconds, const CostGraph& bytes, double limit);

}  // namespace partita
