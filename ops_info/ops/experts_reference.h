#pragma once

#include <vector>

#include "graph/array.h"
#include "ops_info/call.h"

namespace partita {

// OpInfo::Evaluate for each of the three operators of routed experts.
void EvaluateExperts(const Call& call, const std::vector<Array>& inputs,
                     const std::vector<Array>& outputs);

}  // namespace partita
