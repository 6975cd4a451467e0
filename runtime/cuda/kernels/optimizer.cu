#include "runtime/cuda/kernels/optimizer.h"
#include "runtime/cuda/kernels/reduce.cuh"

namespace partita::cuda {

template <typename Step>
const Step* LaunchStep(const Operands& operands, int settings_input, bool decay) {
  const auto* settings = static_cast<const double*>(operands.in[settings_input].data);
  const auto* totals = static_cast<const double*>(operands.in[settings_input + 1].data);
  auto* step = static_cast<Step*>(operands.workspace);
  ThreadForEach(operands.stream, 1,
                [=] __device__(int64_t) { *step = Step(settings, totals, decay); });
  return step;
}

template const SgdStep<float>* LaunchStep(const Operands&, int, bool);
template const AdamWStep<float>* LaunchStep(const Operands&, int, bool);

void LaunchAddSquares(const Operands& operands, const ReductionGrid& grid) {
  const In total = operands.in[0];
  const In x = operands.in[1];
  const auto term = [=] __device__(int64_t, int64_t i) {
    const auto value = Load<double>(x, i);
    return value * value + (i == 0 ? Load<double>(total, 0) : 0.0);
  };
  Reduce<double>(operands.stream, grid, Reduction::kSum, term, operands.out[0], operands.workspace);
}

void LaunchSgdUpdate(const Operands& operands, int64_t count, bool decay, bool has_velocity) {
  const int gradient_input = has_velocity ? 2 : 1;
  const auto* gradient = static_cast<const float*>(operands.in[gradient_input].data);
  auto* weight = static_cast<float*>(operands.out[0].data);
  auto* velocity = static_cast<float*>(operands.out[1].data);
  const auto* step = LaunchStep<SgdStep<float>>(operands, gradient_input + 1, decay);
  ThreadForEach(operands.stream, count, [=] __device__(int64_t i) {
    if (!step->applies) return;
    if (has_velocity) {
      step->Update(weight[i], velocity[i], gradient[i]);
    } else {
      step->Update(weight[i], gradient[i]);
    }
  });
}

void LaunchAdamWUpdate(const Operands& operands, int64_t count, bool decay) {
  constexpr int kGradientInput = 3;
  const auto* gradient = static_cast<const float*>(operands.in[kGradientInput].data);
  auto* weight = static_cast<float*>(operands.out[0].data);
  auto* m = static_cast<float*>(operands.out[1].data);
  auto* v = static_cast<float*>(operands.out[2].data);
  const auto* step = LaunchStep<AdamWStep<float>>(operands, kGradientInput + 1, decay);
  ThreadForEach(operands.stream, count, [=] __device__(int64_t i) {
    if (step->applies) step->Update(weight[i], m[i], v[i], gradient[i]);
  });
}

}  // namespace partita::cuda
