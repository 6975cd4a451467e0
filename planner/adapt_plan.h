#pragma once

#include "program/plan.h"

namespace partita {

// A plan for one graph, carried over by name to another of the same model, as from training to
// evaluation. An operator that the plan lacks joins the latest chunk that it reads from, and
// splits the batch where its predecessor does.
Plan AdaptPlan(const Plan& plan, const StepGraph& from, const StepGraph& to);

}  // namespace partita
