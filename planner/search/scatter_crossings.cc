#include "planner/search/scatter_crossings.h"

#include "cost_model/traffic_cost.h"
#include "planner/stage/restrictions.h"

namespace partita {
namespace {

void Scatter(const StepGraph& step, const Cluster& cluster, Spread between, TensorId t,
             int stage_index, Plan& plan) {
  const Stage& stage = plan.devices.stages()[stage_index];
  const Site site{stage.mesh, 0, plan.RowsOf(0)};
  const Layout shared = SharedLayout(step, plan, stage_index, t);
  Layout best = shared;
  const double bytes = LocalBytes(step.types[t], shared, site);
  double least = TrafficSeconds(cluster, TrafficKind::kSend, between, bytes);
  for (int axis = 0; axis < stage.mesh.axes(); ++axis) {
    const Layout split = ShardParameter(step.types[t], shared, {2, Only(axis)}, site).gradient;
    if (split == shared) continue;
    const Spread group = SpreadOf(cluster, stage.Group(0, Only(axis)));
    const double seconds = TrafficSeconds(cluster, TrafficKind::kSend, between,
                                          LocalBytes(step.types[t], split, site)) +
                           TrafficSeconds(cluster, TrafficKind::kAllGather, group, bytes);
    if (seconds < least) std::tie(best, least) = std::tie(split, seconds);
  }
  if (best != shared) plan.layouts[stage_index].shared[t] = best;
}

}  // namespace

void ScatterCrossings(const StepGraph& step, const Cluster& cluster, Plan& plan) {
  for (const Crossing& crossing : FindCrossings(step, plan)) {
    const int from = plan.chunk_stages[crossing.from_chunk];
    const int to = plan.chunk_stages[crossing.to_chunk];
    const std::vector<Stage>& stages = plan.devices.stages();
    const Spread between =
        SpreadOf(cluster, std::vector{stages[from].ranks[0], stages[to].ranks[0]});
    for (const int stage : {from, to})
      Scatter(step, cluster, between, crossing.tensor, stage, plan);
  }
}

}  // namespace partita
