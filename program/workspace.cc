#include "program/workspace.h"

#include <algorithm>

#include "ops_info/op_info.h"

namespace partita {

// A convolution copies its operands into the order that its library prefers. What other kernels
// need is mostly a few tiles for each thread.
int64_t EstimateWorkspaceBytes(const Program& program) {
  double most = 0;
  for (const Segment& segment : program.segments) {
    for (const Step& step : segment.steps) {
      const auto* kernel = std::get_if<KernelStep>(&step.action);
      if (kernel != nullptr && kernel->call->op.starts_with("Conv"))
        most = std::max(most, OperandBytes(*kernel->call));
    }
  }
  return most;
}

}  // namespace partita
