#include "planner/adapt_plan.h"

#include <algorithm>
#include <map>
#include <string>
#include <utility>

namespace partita {
namespace {

// Renames a strategy's factors: by name for the same operator, or else only the batch.
Layout Carried(Layout strategy, const OperatorKind& from, const OperatorKind& to,
               bool same_operator) {
  std::vector<int> renamed(from.factors().size(), kNone);
  for (int f = 0; f < from.factors().size(); ++f) {
    for (int g = 0; g < to.factors().size() && renamed[f] == kNone; ++g) {
      const bool alike = same_operator
                             ? from.factors().names[f] == to.factors().names[g]
                             : from.roles[f] == Role::kBatch && to.roles[g] == Role::kBatch;
      if (alike && std::ranges::count(renamed, g) == 0) renamed[f] = g;
    }
  }
  return strategy.Renamed(renamed, Layout::kReplicated);
}

}  // namespace

std::optional<Plan> TryToAdaptPlan(const Plan& plan, const StepGraph& from, const StepGraph& to) {
  std::map<std::string, OperatorId> old_operators;
  std::map<std::string, TensorId> old_parameters;
  for (OperatorId op = 0; op < std::ssize(from.operators); ++op)
    old_operators[from.operators[op].name] = op;
  for (const TensorId t : from.graph.TensorsOfKind(TensorKind::kParameter))
    old_parameters[from.tensor(t).name] = t;
  for (const TensorId t : to.graph.TensorsOfKind(TensorKind::kParameter)) {
    const Tensor& parameter = to.tensor(t);
    const auto old = old_parameters.find(parameter.name);
    if (old == old_parameters.end() || from.tensor(old->second).shape != parameter.shape)
      throw InputError("evaluation has a parameter '{}' that training lacks; make it in both",
                       parameter.name);
  }

  Plan adapted = plan;
  adapted.operators.clear();
  adapted.layouts.assign(plan.layouts.size(), {});
  if (!to.row_coupling.empty()) adapted.microbatches = plan.batch / to.batch;
  OperatorId model = 0;  // The last operator that both have.
  std::map<int, int> chunks;
  for (OperatorId id = 0; id < std::ssize(to.operators); ++id) {
    const Operator& op = to.operators[id];
    const bool known = old_operators.contains(op.name);
    if (known) model = old_operators[op.name];
    int chunk = plan.operators[model].chunk;
    for (const TensorId t : op.inputs) {
      if (to.uses[t].producer.op != kNone)
        chunk = std::max(chunk, adapted.operators[to.uses[t].producer.op].chunk);
    }
    const int stage = plan.chunk_stages[chunk];
    const Layout strategy =
        stage == plan.StageOf(model) ? plan.operators[model].strategy : Layout();
    adapted.operators.push_back(
        {chunk, Carried(strategy, from.KindOf(model), to.KindOf(id), known)});
    chunks[chunk] = stage;
    for (const TensorId t : op.inputs) {
      if (!to.IsParameter(t)) continue;
      const TensorId old = old_parameters.at(to.tensor(t).name);
      const auto& planned = plan.layouts[stage].parameters;
      const bool keeps =
          planned.contains(old) && from.types[old].factors.size() == to.types[t].factors.size();
      adapted.layouts[stage].parameters[t] = keeps ? planned.at(old) : ParameterLayouts();
    }
  }
  if (std::ssize(chunks) != plan.chunks()) return std::nullopt;
  return adapted;
}

Plan AdaptPlan(const Plan& plan, const StepGraph& from, const StepGraph& to) {
  std::optional<Plan> adapted = TryToAdaptPlan(plan, from, to);
  if (adapted) return *std::move(adapted);
  throw InputError("one of the plan's chunks only serves training: leave out --plan to evaluate");
}

}  // namespace partita
