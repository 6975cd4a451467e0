#include "program/gpu/prediction.h"

#include <algorithm>
#include <unordered_set>

#include "program/gpu/workspace.h"

namespace partita {

int64_t PredictGpuWorkspaceBytes(const Program& program) {
  std::unordered_set<const Call*> seen;
  int64_t most = 0;
  for (const Segment& segment : program.segments) {
    for (const Step& step : segment.steps) {
      const auto* kernel = std::get_if<KernelStep>(&step.action);
      if (kernel == nullptr || !seen.insert(kernel->call.get()).second) continue;
      most = std::max(most, GpuWorkspaceBytes(*kernel->call));
    }
  }
  return most;
}

}  // namespace partita
