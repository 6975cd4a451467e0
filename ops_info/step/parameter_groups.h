#pragma once

#include <string>
#include <vector>

#include "ops_info/step/optimizers/optimizer_info.h"
#include "ops_info/step/step_graph.h"

namespace partita {

// For each tensor; only those of parameters mean anything.
std::vector<ParameterRole> FindParameterRoles(const StepGraph& step);

// Puts each trained parameter in a group, and gives it the update of that group.
void AssignUpdates(const StepOptions& options, StepGraph& step);

// Such as "Of the parameters, muon updates 14, and adamw 7". Empty unless `chosen` delegates some.
std::string DescribeDelegation(const StepGraph& step, OptimizerKind chosen);

}  // namespace partita
