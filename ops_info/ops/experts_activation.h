#pragma once

#include "ops_info/experts_description.h"
#include "ops_info/ops/experts.h"

namespace partita {

// Traces the function, and derives its gradient from those of the operators that it uses. Throws
// InputError if one of those is not elementwise.
ExpertsActivation TraceActivation(const ExpertFunction& function, int projections);

}  // namespace partita
