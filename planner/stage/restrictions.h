#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "graph/layout.h"
#include "ops_info/step/routed_layers.h"
#include "planner/stage/piece.h"

namespace partita {

// How a parameter is sharded beyond its use: ZeRO's stage, over those of `axes` that leave it
// whole.
struct Sharding {
  int level = 0;
  AxisSet axes = 0;
  AxisSet axes_for_experts = 0;  // Further ones, for the weights of routed experts alone.
};

// The layouts that a sharding gives. Each axis goes to the factor that it divides most evenly.
ParameterLayouts ShardParameter(const FactoredType& type, Layout use, Sharding sharding,
                                const Site& site);

// Narrows the search on one mesh. Each function gives what an axis may be used for: factors,
// Layout::kReplicated and, for a tensor, Layout::kPartial. Where one is absent or returns nothing,
// the axis is free.
struct Restrictions {
  std::function<std::optional<std::vector<int>>(int kind, int axis)> operator_uses;
  std::function<std::optional<std::vector<int>>(const TensorClass& tensor, int axis)> tensor_uses;
  std::optional<Sharding> sharding;
  // Where an operator's factor of the weights has several axes, these divide what the others leave.
  AxisSet inner_axes = 0;
  // Whether tensor-parallel traffic runs under products. If absent, it does where that pays.
  std::optional<bool> tp_overlap;
};

// The places in `roles` that have this one.
std::vector<int> WithRole(const std::vector<Role>& roles, Role role);

// Whether any tensor has a factor of this role.
bool HasRole(const StepGraph& step, Role role);

// Each of the first axes splits only factors of its role, and any further axes are free. With
// `sequence_parallel`, an axis of the model splits the sequence between the weights.
//
// Routed experts choose apart from the rest: `experts` says what each of those axes may do for
// them. Where it splits their tokens, it takes the batch if that is its role, or else the sequence.
Restrictions RestrictToRoles(const StepGraph& step, const std::vector<Role>& axes,
                             bool sequence_parallel,
                             const std::vector<std::vector<ExpertSplit>>& experts);

// All that an axis can do for routed experts but repeat their work.
std::vector<ExpertSplit> AnyExpertSplit();

// None, for up to three axes. Only a pin calls for more, and free tables would then take minutes,
// so all axes but the last split the batch.
Restrictions DefaultRestrictions(const StepGraph& step, const Mesh& mesh);

// A mesh that a stage may take.
struct MeshOption {
  Mesh mesh;
  std::shared_ptr<const Restrictions> restrictions;  // Null for the default ones.
};

}  // namespace partita
