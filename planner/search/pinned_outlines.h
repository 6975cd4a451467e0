#pragma once

#include <vector>

#include "planner/search/pipeline.h"

namespace partita {

// The outlines that keep the request's placements. Where pins leave room, their cuts are open, and
// the ranks that no pin names form further stages. Micro-batches and schedule are still to be set.
std::vector<Outline> PinnedOutlines(SearchSpace& space);

}  // namespace partita
