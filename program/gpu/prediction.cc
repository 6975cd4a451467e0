#include "program/gpu/prediction.h"

#include <algorithm>
#include <unordered_set>
#include <vector>

#include "graph/arithmetic.h"
#include "ops_info/op_info.h"
#include "ops_info/op_names.h"
#include "program/gpu/experts_layout.h"
#include "program/gpu/workspace.h"

namespace partita {

int64_t GpuWorkspaceBytes(const Call& call, Fp8Path fp8_path) {
  if (call.op == ops::kFp8MatMul) {
    const Fp8Layout layout(call, fp8_path);
    return layout.staged_bytes + layout.algorithm_bytes;
  }
  const OpInfo& info = InfoOf(call.op);
  switch (info.Family()) {
    case KernelFamily::kProduct: return ProductWorkspaceBytes(call);
    case KernelFamily::kConvolution: return ConvolutionWorkspaceBytes(call);
    case KernelFamily::kAttention: return AttentionWorkspaceBytes(call);
    case KernelFamily::kExperts: return ExpertsLayout(ExpertsDescription(call)).bytes;
    case KernelFamily::kOther: break;
  }
  return info.GpuScratchBytes(call);
}

int64_t PredictGpuWorkspaceBytes(const Program& program, const Device& device) {
  const Fp8Path fp8_path = device.matrix_flops_8 == 0 ? Fp8Path::kEmulated
                           : device.fp8_by_rows       ? Fp8Path::kByRows
                                                      : Fp8Path::kByBlocks;
  std::unordered_set<const Call*> seen;
  int64_t most = 0;
  for (const Segment& segment : program.segments) {
    for (const Step& step : segment.steps) {
      const auto* kernel = std::get_if<KernelStep>(&step.action);
      if (kernel == nullptr || !seen.insert(kernel->call.get()).second) continue;
      most = std::max(most, GpuWorkspaceBytes(*kernel->call, fp8_path));
    }
  }
  return most;
}

int64_t GpuBatchBytes(const Program& program) {
  constexpr int64_t kAlignment = 256;
  std::vector<int64_t> of_segments;
  for (const Segment& segment : program.segments) {
    int64_t& bytes = of_segments.emplace_back();
    for (const Step& step : segment.steps) {
      if (std::holds_alternative<LoadStep>(step.action))
        bytes += RoundUp(program.buffers[step.writes[0]].bytes, kAlignment);
    }
  }
  int64_t total = 0;
  for (const ScheduleEntry& entry : program.schedule) total += of_segments[entry.segment];
  return total;
}

}  // namespace partita
