#include "planner/baselines/grid.h"

#include <algorithm>
#include <numeric>
#include <set>

namespace partita {
namespace {

// The ways to make tp two axes, for operators that have no one factor that it divides.
std::set<int> OuterSizes(const StepGraph& step, int tp) {
  std::set<int> sizes;
  for (const auto& kind : step.kinds) {
    const std::vector<int> factors = WithRole(kind->roles, Role::kModel);
    const auto common = [&](int f) { return std::gcd<int64_t>(kind->factors().extents[f], tp); };
    if (factors.size() < 2 || std::ranges::any_of(factors, [&](int f) { return common(f) == tp; }))
      continue;
    for (const int f : factors) {
      if (common(f) > 1) sizes.insert(common(f));
    }
  }
  return sizes;
}

MeshOption MakeOption(const StepGraph& step, const Grid& grid, int outer_tp) {
  std::vector<int> shape;
  std::vector<Role> axes;
  Sharding sharding{grid.zero};
  for (const auto& [size, role] : {std::pair{grid.dp, Role::kBatch},
                                   {grid.cp, Role::kSequence},
                                   {outer_tp, Role::kModel},
                                   {grid.tp / outer_tp, Role::kModel}}) {
    if (size == 1) continue;
    if (role != Role::kModel) sharding.axes |= Only(shape.size());
    shape.push_back(size);
    axes.push_back(role);
  }
  Restrictions restrictions = RestrictToRoles(step, axes, grid.sp);
  restrictions.sharding = sharding;
  return {Mesh(shape), std::make_shared<Restrictions>(std::move(restrictions))};
}

}  // namespace

std::vector<MeshOption> GridMeshes(const StepGraph& step, const Grid& grid) {
  std::vector<MeshOption> options = {MakeOption(step, grid, 1)};
  for (const int outer : OuterSizes(step, grid.tp))
    options.push_back(MakeOption(step, grid, outer));
  return options;
}

}  // namespace partita
