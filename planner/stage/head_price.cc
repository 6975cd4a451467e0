#include "planner/stage/head_price.h"

#include <algorithm>
#include <unordered_map>
#include <vector>

#include "cost_model/kernel_cost.h"
#include "program/lower/head_blocks.h"
#include "program/passes/lifetimes.h"
#include "program/simulate/step_work.h"

namespace partita {
namespace {

double KernelsSeconds(const Program& program, const Device& device) {
  std::unordered_map<const Call*, double> of_call;
  double seconds = 0;
  for (const Step& step : program.segments[0].steps) {
    const auto* kernel = std::get_if<KernelStep>(&step.action);
    double of_copy = 0;
    double& own = kernel != nullptr ? of_call[kernel->call.get()] : of_copy;
    if (own == 0) {
      const auto [name, dtype, work] = WorkOf(program, step, device);
      own = WorkSeconds(device, name, dtype, work);
    }
    seconds += own;
  }
  return seconds;
}

// The most that its buffers hold at once.
double PeakBytes(const Program& program) {
  const std::vector<Lifetime> lives = FindLifetimes(program);
  std::vector<int64_t> changes(program.segments[0].steps.size() + 1);
  for (size_t b = 0; b < lives.size(); ++b) {
    if (!lives[b].used() || program.buffers[b].persistent) continue;
    changes[lives[b].first] += program.buffers[b].bytes;
    changes[lives[b].last + 1] -= program.buffers[b].bytes;
  }
  int64_t live = 0, most = 0;
  for (const int64_t change : changes) most = std::max(most, live += change);
  return most;
}

}  // namespace

HeadPrice PriceHead(const StepGraph& step, const Head& head, Layout strategy, Resharder& resharder,
                    bool accumulates) {
  const Device& device = resharder.links().device;
  const HeadShare share(step, head, strategy, resharder.site());
  ProgramBuilder builder(0);
  builder.StartSegment(Phase::kBackward);
  const DType dtype = step.KindOf(head.product).InputType(0).dtype;
  const auto given = [&](DType type, int64_t count) {
    return builder.NewPersistent(count * SizeOf(type), MemoryKind::kWeights);
  };
  const int64_t classes = share.classes.size;
  const HeadOperands operands{
      .input = given(dtype, share.rows * share.width),
      .weight = given(dtype, classes * share.width),
      .bias = head.bias.op != kNone ? given(dtype, classes) : kNone,
      .labels = given(DType::kInt64, share.rows),
      .loss_gradients = given(DType::kFloat32, share.rows),
      .weight_sum = accumulates ? given(DType::kFloat32, classes * share.width) : kNone};

  // The edges between the loss's operators already pay for one reduction of each of its vectors.
  constexpr int kReductionsOnEdges = 3;
  int reductions = 0;
  double traffic = 0;
  Layout partial;
  for (int axis = 0; axis < resharder.site().mesh.axes(); ++axis) {
    if (share.class_axes & Only(axis)) partial = partial.With(axis, Layout::kPartial);
  }
  const auto reduce = [&](ProgramBuilder::Flat vector, Reduction) {
    if (++reductions <= kReductionsOnEdges) return;
    const int64_t count = builder.BytesOf(vector.buffer) / SizeOf(vector.dtype);
    traffic += resharder.Seconds(FactoredType::Of({vector.dtype, {count}}), partial, Layout());
  };
  const HeadSettings settings{.is_gpu = device.IsGpu(), .only_full_blocks = true, .reduce = reduce};
  const HeadResults results = EmitHeadBlocks(step, head, share, settings, operands, builder);

  Program& program = builder.program();
  // The parameter's own table counts this one.
  if (results.weight_gradient != kNone) program.buffers[results.weight_gradient].persistent = true;
  return {KernelsSeconds(program, device) + traffic, PeakBytes(program)};
}

}  // namespace partita
