#include "tests/training/placement.h"

#include <algorithm>
#include <set>
#include <utility>

#include "io/glob.h"
#include "program/plan/plan_check.h"

namespace partita {
namespace {

std::vector<int> FactorsToSplit(const OperatorKind& kind, const Placement::Cut* cut) {
  std::vector<int> factors;
  for (int f = 0; f < kind.factors().size(); ++f) {
    if (cut == nullptr) {
      if (kind.roles[f] == Role::kBatch) factors.push_back(f);
    } else if (const int own = kind.factors().inputs[cut->input][f]; own != kNone) {
      if (kind.InputType(cut->input).factors[own].dim == cut->dim) factors.push_back(f);
    }
  }
  return factors;
}

Layout StrategyOf(const StepGraph& step, OperatorId id, const Placement& placement,
                  const Mesh& mesh) {
  const auto cut = std::ranges::find_if(placement.cuts, [&](const Placement::Cut& each) {
    return MatchesGlob(each.operators, step.operators[id].name);
  });
  const bool is_cut = cut != placement.cuts.end();
  const std::vector<int> factors = FactorsToSplit(step.KindOf(id), is_cut ? &*cut : nullptr);
  PARTITA_CHECK(!is_cut || cut->dim == kNone || !factors.empty());
  Layout strategy;
  for (int axis = 0; axis < mesh.axes() && !factors.empty(); ++axis)
    strategy = strategy.With(axis, factors[std::min<size_t>(axis, factors.size() - 1)]);
  return strategy;
}

void AddParameters(const StepGraph& step, OperatorId id, Plan& plan) {
  for (int i = 0; i < std::ssize(step.operators[id].inputs); ++i) {
    const TensorId t = step.operators[id].inputs[i];
    if (!step.IsParameter(t)) continue;
    const Layout use = plan.operators[id].strategy.Renamed(
        step.KindOf(id).factors().inputs[i],
        step.uses[t].has_gradient ? Layout::kPartial : Layout::kReplicated);
    plan.layouts[plan.StageOf(id)].parameters.try_emplace(t, use, use.WithoutPartial(), use,
                                                          use.WithoutPartial());
  }
}

}  // namespace

int Placement::ranks() const {
  int ranks = 0;
  for (const Mesh& mesh : meshes) ranks += mesh.size();
  return ranks;
}

Plan Place(const StepGraph& step, const Placement& placement) {
  std::vector<Stage> stages;
  int dealt = 0;
  for (const Mesh& mesh : placement.meshes)
    stages.push_back({RankRange(mesh.size(), std::exchange(dealt, dealt + mesh.size())), mesh});
  Plan plan{dealt,
            step.batch,
            placement.microbatches,
            placement.schedule,
            DeviceManager(stages),
            std::vector<StageLayouts>(stages.size()),
            {0}};
  for (OperatorId id = 0; id < std::ssize(step.operators); ++id) {
    if (plan.chunks() <= std::ssize(placement.chunk_starts) &&
        MatchesGlob(placement.chunk_starts[plan.chunks() - 1], step.operators[id].name)) {
      plan.chunk_stages.push_back(plan.chunks() % stages.size());
    }
    plan.operators.push_back(
        {plan.chunks() - 1, StrategyOf(step, id, placement, stages[plan.chunk_stages.back()].mesh),
         placement.recompute});
  }
  if (placement.edit) placement.edit(step, plan);
  for (OperatorId id = 0; id < std::ssize(step.operators); ++id) AddParameters(step, id, plan);
  CheckPlan(step, plan);
  return plan;
}

std::vector<Layout> AllLayouts(const Mesh& mesh, int factors, bool with_partial) {
  std::set<Layout> all;
  std::vector<int> order = RankRange(mesh.axes());
  do {
    std::vector<Layout> layouts = {Layout()};
    for (const int axis : order) {
      for (const Layout layout : std::exchange(layouts, {})) {
        for (int use = with_partial ? Layout::kPartial : Layout::kReplicated; use < factors; ++use)
          layouts.push_back(layout.With(axis, use));
      }
    }
    all.insert(layouts.begin(), layouts.end());
  } while (std::ranges::next_permutation(order).found);
  return {all.begin(), all.end()};
}

}  // namespace partita
