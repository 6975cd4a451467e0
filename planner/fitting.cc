#include "planner/fitting.h"

#include <algorithm>

#include "cost_model/host_link.h"
#include "ops_info/step/update_kind.h"
#include "planner/search/smallest.h"

namespace partita {

bool ParametersMayFit(const PlanRequest& request) {
  const StepGraph& step = request.step;
  double on_devices = 0, state = 0;
  for (const TensorId t : step.graph.TensorsOfKind(TensorKind::kParameter)) {
    if (step.uses[t].readers.empty()) continue;
    const DType dtype = step.types[t].dtype;
    const double elements = NumElements(step.tensor(t).shape);
    const bool trains = step.uses[t].has_gradient;
    on_devices += elements * SizeOf(dtype) * (trains ? 2 : 1);
    if (!trains) continue;
    const int copies = step.UpdateOf(t).moments() + (AccumulatorOf(dtype) != dtype ? 1 : 0);
    state += elements * SizeOf(AccumulatorOf(dtype)) * copies;
  }
  const std::optional<Offload>& asked = request.options.offload;
  double room = 0, host_room = 0;
  for (int rank = 0; rank < request.cluster.devices; ++rank) {
    const Device& device = request.cluster.DeviceOf(rank);
    room += std::max(request.MemoryLimit(device) - device.reserved_bytes, 0.0);
    if (asked ? asked->optimizer : HasHost(device))
      host_room += request.LimitExceedsDevices() ? state : HostRoom(device, 0);
  }
  return on_devices <= room && on_devices + state <= room + host_room;
}

bool SomePlanFits(const PlanRequest& request) {
  if (!ParametersMayFit(request)) return false;
  SearchSpace space(request);
  return DoesSmallestFit(space);
}

}  // namespace partita
