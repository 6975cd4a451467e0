#include "program/simulate/workspace.h"

#include <algorithm>

#include "ops_info/op_info.h"

namespace partita {

// A convolution reorders its weight, and may widen or transform its other operands. What other
// kernels need is mostly a few megabytes for each thread, and is left out.
int64_t EstimateWorkspaceBytes(const Program& program) {
  double most = 0;
  for (const Segment& segment : program.segments) {
    for (const Step& step : segment.steps) {
      const auto* kernel = std::get_if<KernelStep>(&step.action);
      if (kernel != nullptr && InfoOf(kernel->call->op).Family() == KernelFamily::kConvolution)
        most = std::max(most, OperandBytes(*kernel->call));
    }
  }
  return most;
}

}  // namespace partita
