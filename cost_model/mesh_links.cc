#include "cost_model/mesh_links.h"

#include <algorithm>

namespace partita {

MeshLinks MeshLinks::Of(const Cluster& cluster, const Stage& stage) {
  MeshLinks links{stage.mesh, cluster.WeakestOf(stage.ranks)};
  for (AxisSet axes = 0; axes <= stage.mesh.all_axes(); ++axes) {
    Spread widest;
    // Groups lie alike on the nodes once there have been as many as a node has devices.
    std::vector<int> leaders = stage.mesh.Group(0, stage.mesh.all_axes() & ~axes);
    leaders.resize(std::min<size_t>(leaders.size(), cluster.devices_per_node));
    for (const int leader : leaders) {
      widest = std::max(widest, SpreadOf(cluster, stage.Group(leader, axes)));
    }
    links.spreads.push_back(widest);
  }
  return links;
}

}  // namespace partita
