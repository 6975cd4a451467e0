#pragma once

#include <span>

#include "program/lower/schedule.h"
#include "program/passes/host/activations.h"
#include "program/plan/plan.h"

namespace partita {

// For the stage that has this schedule.
OffloadRules OffloadRulesOf(const StepGraph& step, const Plan& plan, std::span<const Task> tasks);

}  // namespace partita
