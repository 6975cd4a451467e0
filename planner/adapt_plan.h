#pragma once

#include <optional>

#include "program/plan/plan.h"

namespace partita {

// A plan for one graph, carried over by name to another of the same model, as from training to
// evaluation. An operator that the plan lacks joins the latest chunk that it reads from, and
// splits the batch where its predecessor does.
Plan AdaptPlan(const Plan& plan, const StepGraph& from, const StepGraph& to);
// The same, but nothing where one of the chunks would be empty.
std::optional<Plan> TryToAdaptPlan(const Plan& plan, const StepGraph& from, const StepGraph& to);

// For two graphs that both train, where `to` may have other parameters. A new one is replicated.
// Recomputation and shared layouts stay, and a chunk or a stage that is left empty goes.
Plan MigratePlan(const Plan& plan, const StepGraph& from, const StepGraph& to);

}  // namespace partita
