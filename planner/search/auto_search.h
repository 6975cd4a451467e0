#pragma once

#include <vector>

#include "planner/search/candidate.h"

namespace partita {

struct Shortlist {
  std::vector<Candidate> candidates;  // The best by the tables first.
  double bound = kInfeasible;         // On the table cost of all that the search covers.
};

// Searches stages, cuts, micro-batches, schedules, meshes, strategies, sharding and recomputation
// together.
Shortlist SearchAll(SearchSpace& space);

// The same among plans of one stage, for those that the tables put below `seconds`.
std::vector<Candidate> SearchOneStage(SearchSpace& space, double seconds);

// Candidates that hold as little as they can.
std::vector<Candidate> SmallestCandidates(SearchSpace& space);

}  // namespace partita
