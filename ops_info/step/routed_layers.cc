#include "ops_info/step/routed_layers.h"

#include <algorithm>

#include "ops_info/op_names.h"

namespace partita {

bool IsRouted(const OperatorKind& kind) {
  return kind.node().op == ops::kExperts && std::ranges::count(kind.roles, Role::kExperts) > 0;
}

std::vector<OperatorId> RoutedOperators(const StepGraph& step) {
  std::vector<OperatorId> routed;
  for (OperatorId op = 0; op < std::ssize(step.operators); ++op) {
    if (IsRouted(step.KindOf(op))) routed.push_back(op);
  }
  return routed;
}

ExpertSplit ExpertSplitOf(const OperatorKind& kind, int use) {
  if (use < 0) return ExpertSplit::kNothing;
  if (kind.TokenFactorOf(use) != kNone) return ExpertSplit::kTravel;
  if (kind.roles[use] == Role::kExperts) return ExpertSplit::kExperts;
  return kind.factors().inputs[0][use] == kNone ? ExpertSplit::kInnerWidth : ExpertSplit::kTokens;
}

std::vector<int> UnpairedCuts(const OperatorKind& kind, Layout strategy, const Mesh& mesh) {
  std::vector<int> cuts(kind.factors().size(), 1);
  // The paired factors come last, so this is the experts' own.
  const auto experts = std::ranges::find(kind.roles, Role::kExperts) - kind.roles.begin();
  for (int f = 0; f < std::ssize(cuts); ++f) {
    const int tokens = kind.TokenFactorOf(f);
    cuts[tokens == kNone ? f : tokens] *= CutsOf(strategy, f, mesh);
    if (tokens != kNone) cuts[experts] *= CutsOf(strategy, f, mesh);
  }
  return cuts;
}

}  // namespace partita
