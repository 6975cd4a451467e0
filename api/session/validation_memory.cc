#include "api/session/validation_memory.h"

#include <algorithm>
#include <array>

#include "planner/adapt_plan.h"
#include "program/gpu/prediction.h"
#include "program/group_uses.h"
#include "program/lower/lowering.h"

namespace partita {

int64_t ValidationBytes(const Job& training, const Plan& plan, const Cluster& cluster) {
  const Job validation = LoadJob(training.options, {.training = false}, plan.microbatches);
  const std::optional<Plan> adapted = TryToAdaptPlan(plan, training.step, validation.step);
  if (!adapted) return 0;  // It then gets a plan of its own, in the memory that is left.
  std::vector<int> ranks;
  for (const Stage& stage : plan.devices.stages()) ranks.push_back(stage.ranks[0]);
  const std::vector<Program> trains = Lower(training.step, plan, cluster, training.lowering, ranks);
  const std::vector<Program> validates =
      Lower(validation.step, *adapted, cluster, validation.lowering, ranks);
  int64_t most = 0;
  for (size_t s = 0; s < ranks.size(); ++s) {
    const std::array both = {&trains[s], &validates[s]};
    const Device& device = cluster.DeviceOf(ranks[s]);
    const int64_t workspace = PredictGpuWorkspaceBytes(validates[s], device);
    most = std::max(most,
                    GpuBatchBytes(validates[s]) +
                        CommunicatorBytes(GroupUsesOf(both), cluster, ranks[s]) -
                        CommunicatorBytes(GroupUsesOf(trains[s]), cluster, ranks[s]) +
                        (workspace > PredictGpuWorkspaceBytes(trains[s], device) ? workspace : 0));
  }
  return most;
}

}  // namespace partita
