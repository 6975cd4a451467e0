#pragma once

// Whether a step's head runs in blocks of rows.

#include <optional>
#include <string>

#include "ops_info/step/head.h"
#include "program/lower/lowering_options.h"
#include "program/plan/plan.h"

namespace partita {

// The head that does so under a plan that allows it.
std::optional<Head> HeadForBlocks(const StepGraph& step, const LoweringOptions& options);

// For people: what in the plan makes it hold whole logits. Empty if nothing does.
std::string ObstacleToBlocks(const StepGraph& step, const Head& head, const Plan& plan);

}  // namespace partita
