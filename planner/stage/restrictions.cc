#include "planner/stage/restrictions.h"

#include <algorithm>
#include <iterator>

#include "ops_info/step/low_rank.h"

namespace partita {
namespace {

std::vector<int> OperatorUses(const OperatorKind& kind, Role axis, bool sequence_parallel) {
  std::vector<int> uses = WithRole(kind.roles, axis);
  // Splitting its rank would leave it a sum as wide as its layer's to reduce.
  if (axis == Role::kModel && IsLowRank(kind.node())) {
    if (sequence_parallel)
      std::ranges::copy(WithRole(kind.roles, Role::kSequence), std::back_inserter(uses));
    uses.push_back(Layout::kReplicated);
  }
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

}  // namespace

std::vector<int> WithRole(const std::vector<Role>& roles, Role role) {
  std::vector<int> factors;
  for (int f = 0; f < std::ssize(roles); ++f) {
    if (roles[f] == role) factors.push_back(f);
  }
  return factors;
}

ParameterLayouts ShardParameter(const FactoredType& type, Layout use, Sharding sharding,
                                const Site& site) {
  const Layout whole = use.WithoutPartial();
  ParameterLayouts layouts{use, whole, use, whole};
  for (int axis = 0; axis < site.mesh.axes() && sharding.level > 0; ++axis) {
    if (!(sharding.axes & Only(axis)) || whole.At(axis) >= 0 || type.factors.empty()) continue;
    // The outermost factor's shards need no packing, so another must be clearly more even.
    constexpr double kClearly = 0.95;
    int best = 0;
    const auto bytes = [&](int f) { return LocalBytes(type, layouts.state.With(axis, f), site); };
    for (int f = 1; f < std::ssize(type.factors); ++f) {
      if (bytes(f) < kClearly * bytes(best)) best = f;
    }
    layouts.state = layouts.state.With(axis, best);
    if (sharding.level >= 2) layouts.gradient = layouts.gradient.With(axis, best);
  }
  if (sharding.level >= 3) layouts.storage = layouts.state;
  return layouts;
}

Restrictions RestrictToRoles(const StepGraph& step, const std::vector<Role>& axes,
                             bool sequence_parallel) {
  using Uses = std::optional<std::vector<int>>;
  return {[&step, axes, sequence_parallel](int kind, int axis) -> Uses {
            if (axis >= std::ssize(axes)) return std::nullopt;
            return OperatorUses(*step.kinds[kind], axes[axis], sequence_parallel);
          },
          [axes, sequence_parallel](const TensorClass& tensor, int axis) -> Uses {
            if (axis >= std::ssize(axes)) return std::nullopt;
            return TensorUses(tensor, axes[axis], sequence_parallel);
          }};
}

Restrictions DefaultRestrictions(const StepGraph& step, const Mesh& mesh) {
  constexpr int kMostFreeAxes = 3;
  if (mesh.axes() <= kMostFreeAxes) return {};
  return RestrictToRoles(step, std::vector<Role>(mesh.axes() - 1, Role::kBatch), false);
}

}  // namespace partita
