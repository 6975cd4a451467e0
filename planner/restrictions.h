#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "graph/layout.h"
#include "planner/piece.h"

namespace partita {

// How a parameter is sharded beyond its use: ZeRO's stage, over those of `axes` that leave it
// whole.
struct Sharding {
  int level = 0;
  AxisSet axes = 0;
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
};

// A mesh that a stage may take.
struct MeshOption {
  Mesh mesh;
  std::shared_ptr<const Restrictions> restrictions;  // May be null.
};

}  // namespace partita
