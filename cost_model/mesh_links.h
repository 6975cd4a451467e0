#pragma once

#include <vector>

#include "cost_model/cluster.h"
#include "cost_model/device_manager.h"
#include "cost_model/traffic_cost.h"

namespace partita {

// A stage as its costs see it. Stages that are equal in this cost the same on one cluster.
struct MeshLinks {
  Mesh mesh;
  Device device;
  std::vector<Spread> spreads;  // For each set of axes, of its most scattered group.

  static MeshLinks Of(const Cluster& cluster, const Stage& stage);

  auto operator<=>(const MeshLinks&) const = default;
};

}  // namespace partita
