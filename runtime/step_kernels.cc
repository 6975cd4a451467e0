#include "runtime/step_kernels.h"

#include <algorithm>
#include <utility>

namespace partita {

Kernel* StepKernels::Prepare(const Step& step, Backend& backend) {
  if (const auto* kernel = std::get_if<KernelStep>(&step.action)) {
    Kernel*& known = of_call_[kernel->call.get()];
    return known != nullptr ? known : known = Keep(backend.Prepare(*kernel->call));
  }
  if (const auto* copy = std::get_if<CopyStep>(&step.action))
    return Keep(backend.PrepareCopy(copy->copy, copy->dtype));
  if (const auto* fill = std::get_if<FillStep>(&step.action))
    return Keep(backend.PrepareFill(fill->value, fill->dtype, fill->count));
  return nullptr;
}

Kernel* StepKernels::Keep(std::unique_ptr<Kernel> kernel) {
  workspace_bytes_ = std::max(workspace_bytes_, kernel->WorkspaceBytes());
  return kernels_.emplace_back(std::move(kernel)).get();
}

}  // namespace partita
