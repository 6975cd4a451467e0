#include "planner/adapt_plan.h"

#include <algorithm>
#include <map>
#include <set>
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

std::map<std::string, OperatorId> OperatorsByName(const StepGraph& step) {
  std::map<std::string, OperatorId> operators;
  for (OperatorId op = 0; op < std::ssize(step.operators); ++op)
    operators[step.operators[op].name] = op;
  return operators;
}

std::map<std::string, TensorId> ParametersByName(const StepGraph& step) {
  std::map<std::string, TensorId> parameters;
  for (const TensorId t : step.graph.TensorsOfKind(TensorKind::kParameter))
    parameters[step.tensor(t).name] = t;
  return parameters;
}

// Some of its chunks may be empty.
Plan CarriedByName(const Plan& plan, const StepGraph& from, const StepGraph& to) {
  const std::map<std::string, OperatorId> old_operators = OperatorsByName(from);
  const std::map<std::string, TensorId> old_parameters = ParametersByName(from);
  Plan adapted = plan;
  adapted.operators.clear();
  adapted.layouts.assign(plan.layouts.size(), {});
  if (!to.row_coupling.empty()) adapted.microbatches = plan.batch / to.batch;
  OperatorId model = 0;  // The last operator that both have.
  for (OperatorId id = 0; id < std::ssize(to.operators); ++id) {
    const Operator& op = to.operators[id];
    const bool known = old_operators.contains(op.name);
    if (known) model = old_operators.at(op.name);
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
    if (known) adapted.operators.back().slices = plan.operators[model].slices;
    for (const TensorId t : op.inputs) {
      if (!to.IsParameter(t)) continue;
      const auto found = old_parameters.find(to.tensor(t).name);
      const TensorId old = found == old_parameters.end() ? kNone : found->second;
      const auto& planned = plan.layouts[stage].parameters;
      const bool keeps =
          planned.contains(old) && from.types[old].factors.size() == to.types[t].factors.size();
      adapted.layouts[stage].parameters[t] = keeps ? planned.at(old) : ParameterLayouts();
    }
  }
  return adapted;
}

std::set<int> ChunksInUse(const Plan& plan) {
  std::set<int> chunks;
  for (const OperatorPlan& op : plan.operators) chunks.insert(op.chunk);
  return chunks;
}

Plan WithoutEmptyChunks(const Plan& plan) {
  const std::set<int> chunks = ChunksInUse(plan);
  std::map<int, int> new_stages;
  for (const int chunk : chunks) new_stages[plan.chunk_stages[chunk]] = 0;
  Plan compact = plan;
  compact.layouts.clear();
  compact.chunk_stages.clear();
  std::vector<Stage> stages;
  for (auto& [stage, number] : new_stages) {
    number = stages.size();
    stages.push_back(plan.devices.stages()[stage]);
    compact.layouts.push_back(plan.layouts[stage]);
  }
  compact.devices = DeviceManager(std::move(stages));
  std::map<int, int> new_chunks;
  for (const int chunk : chunks) {
    new_chunks[chunk] = compact.chunks();
    compact.chunk_stages.push_back(new_stages[plan.chunk_stages[chunk]]);
  }
  for (OperatorPlan& op : compact.operators) op.chunk = new_chunks[op.chunk];
  return compact;
}

}  // namespace

std::optional<Plan> TryToAdaptPlan(const Plan& plan, const StepGraph& from, const StepGraph& to) {
  const std::map<std::string, TensorId> old_parameters = ParametersByName(from);
  for (const TensorId t : to.graph.TensorsOfKind(TensorKind::kParameter)) {
    const Tensor& parameter = to.tensor(t);
    const auto old = old_parameters.find(parameter.name);
    if (old == old_parameters.end() || from.tensor(old->second).shape != parameter.shape)
      throw InputError("evaluation has a parameter '{}' that training lacks; make it in both",
                       parameter.name);
  }
  Plan adapted = CarriedByName(plan, from, to);
  if (std::ssize(ChunksInUse(adapted)) != plan.chunks()) return std::nullopt;
  return adapted;
}

Plan MigratePlan(const Plan& plan, const StepGraph& from, const StepGraph& to) {
  Plan migrated = CarriedByName(plan, from, to);
  const std::map<std::string, OperatorId> old_operators = OperatorsByName(from);
  for (OperatorId id = 0; id < std::ssize(to.operators); ++id) {
    const auto found = old_operators.find(to.operators[id].name);
    if (found == old_operators.end()) continue;
    migrated.operators[id].recompute = plan.operators[found->second].recompute;
    const Operator& old = from.operators[found->second];
    migrated.operators[id].offload = plan.operators[found->second].offload;
    const int stage = migrated.StageOf(id);
    const auto carry_shared = [&](const std::vector<TensorId>& before,
                                  const std::vector<TensorId>& now) {
      for (const TensorId t : now) {
        if (to.IsFree(t) || to.IsParameter(t)) continue;
        for (const TensorId same : before) {
          if (plan.layouts[stage].shared.contains(same) &&
              from.tensor(same).name == to.tensor(t).name &&
              from.types[same].factors.size() == to.types[t].factors.size()) {
            migrated.layouts[stage].shared[t] = plan.layouts[stage].shared.at(same);
          }
        }
      }
    };
    carry_shared(old.inputs, to.operators[id].inputs);
    carry_shared(old.outputs, to.operators[id].outputs);
  }
  return WithoutEmptyChunks(migrated);
}

Plan AdaptPlan(const Plan& plan, const StepGraph& from, const StepGraph& to) {
  std::optional<Plan> adapted = TryToAdaptPlan(plan, from, to);
  if (adapted) return *std::move(adapted);
  throw InputError("one of the plan's chunks only serves training: leave out `plan` to evaluate");
}

}  // namespace partita
