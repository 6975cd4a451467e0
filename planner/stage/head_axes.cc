#include "planner/stage/head_axes.h"

#include <algorithm>
#include <ranges>

#include "ops_info/op_names.h"
#include "ops_info/step/key_pairing.h"

namespace partita {

std::vector<int> HeadFactorsOf(const OperatorKind& kind) {
  if (kind.node().op != ops::kAttention) {
    const bool mixes_tokens =
        kind.OutputType(0).Has(Role::kSequence) && WithRole(kind.roles, Role::kSequence).empty();
    return mixes_tokens ? WithRole(kind.roles, Role::kModel) : std::vector<int>();
  }
  std::vector<int> heads;
  for (int f = 0; f < kind.factors().size(); ++f) {
    const int of_queries = kind.factors().inputs[0][f];
    if (of_queries != kNone && kind.InputType(0).factors[of_queries].dim == kHeadsDim)
      heads.push_back(f);
  }
  return heads;
}

void SplitHeadsAlong(const StepGraph& step, AxisSet axes, Restrictions& restrictions) {
  if (axes == 0) return;
  restrictions.inner_axes = axes;
  restrictions.operator_uses = [&step, axes, otherwise = restrictions.operator_uses](
                                   int kind, int axis) -> std::optional<std::vector<int>> {
    std::vector<int> heads = HeadFactorsOf(*step.kinds[kind]);
    if ((axes & Only(axis)) == 0 || heads.empty()) return otherwise(kind, axis);
    return heads;
  };
}

Layout WithHeadAxesInside(const OperatorKind& kind, Layout strategy, AxisSet axes) {
  if (axes == 0) return strategy;
  for (const int factor : HeadFactorsOf(kind)) {
    std::vector<int> order = strategy.AxesOf(factor);
    for (const int axis : order | std::views::reverse)
      strategy = strategy.With(axis, Layout::kReplicated);
    std::ranges::stable_partition(order, [&](int axis) { return (axes & Only(axis)) == 0; });
    for (const int axis : order) strategy = strategy.With(axis, factor);
  }
  return strategy;
}

}  // namespace partita
