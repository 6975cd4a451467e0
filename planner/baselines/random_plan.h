#pragma once

#include "planner/stage/search_space.h"
#include "program/plan/plan.h"

namespace partita {

// A legal plan with random cuts, meshes, strategies and layouts, for testing. It has one stage and
// one micro-batch unless the request fixes others.
Plan RandomPlan(const SearchSpace& space);

}  // namespace partita
