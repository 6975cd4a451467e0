#include "planner/grid.h"

#include <algorithm>
#include <numeric>
#include <set>

namespace partita {
namespace {

std::vector<int> WithRole(const std::vector<Role>& roles, Role role) {
  std::vector<int> factors;
  for (int f = 0; f < std::ssize(roles); ++f) {
    if (roles[f] == role) factors.push_back(f);
  }
  return factors;
}

std::vector<int> OperatorUses(const OperatorKind& kind, Role axis, bool sequence_parallel) {
  std::vector<int> uses = WithRole(kind.roles, axis);
  if (uses.empty() && axis == Role::kModel && sequence_parallel) {
    uses = WithRole(kind.roles, Role::kSequence);
    // Only what has the model's width is worth a collective to split.
    if (!kind.OutputType(0).Has(Role::kOther)) uses.push_back(Layout::kReplicated);
  }
  return uses.empty() ? std::vector{Layout::kReplicated} : uses;
}

std::vector<int> TensorUses(const TensorClass& tensor, Role axis, bool sequence_parallel) {
  std::vector<Role> roles;
  for (const auto& factor : tensor.type.factors) roles.push_back(factor.role);
  std::vector<int> uses = WithRole(roles, axis);
  if (axis == Role::kModel && sequence_parallel && !tensor.is_parameter) {
    std::ranges::copy(WithRole(roles, Role::kSequence), std::back_inserter(uses));
  }
  if (axis == Role::kBatch && !uses.empty()) return uses;
  uses.push_back(Layout::kReplicated);
  if (tensor.has_gradient) uses.push_back(Layout::kPartial);
  return uses;
}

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
  const bool sp = grid.sp;
  return {Mesh(shape), std::make_shared<Restrictions>(
                           [&step, axes, sp](int kind, int axis) {
                             return OperatorUses(*step.kinds[kind], axes[axis], sp);
                           },
                           [axes, sp](const TensorClass& tensor, int axis) {
                             return TensorUses(tensor, axes[axis], sp);
                           },
                           sharding)};
}

}  // namespace

std::vector<MeshOption> GridMeshes(const StepGraph& step, const Grid& grid) {
  std::vector<MeshOption> options = {MakeOption(step, grid, 1)};
  for (const int outer : OuterSizes(step, grid.tp))
    options.push_back(MakeOption(step, grid, outer));
  return options;
}

}  // namespace partita
