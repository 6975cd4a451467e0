#include "runtime/cuda/kernels/elements.cuh"
#include "runtime/cuda/kernels/grid.cuh"
#include "runtime/cuda/kernels/softmax.h"

namespace partita::cuda {
namespace {

__device__ float WeightOf(const CrossEntropyShape& shape, int64_t local_class, int64_t label) {
  return shape.base_weight + (shape.first_class + local_class == label ? shape.label_weight : 0.0F);
}

}  // namespace

void LaunchSoftmax(const Operands& operands, AxisView view) {
  const In x = operands.in[0];
  const Out y = operands.out[0];
  WarpForEach(operands.stream, view.lines(), [=] __device__(int64_t line) {
    const int64_t first = view.Offset(line, Lane());
    const int64_t end = view.Offset(line, view.extent);
    const int64_t step = kWarpSize * view.inner;
    float most = -INFINITY;
    for (int64_t i = first; i < end; i += step) most = scalar::Max(most, Load(x, i));
    most = WarpMax(most);
    float sum = 0;
    for (int64_t i = first; i < end; i += step) sum += std::exp(Load(x, i) - most);
    sum = WarpSum(sum);
    for (int64_t i = first; i < end; i += step) Store(y, i, std::exp(Load(x, i) - most) / sum);
  });
}

void LaunchSoftmaxGrad(const Operands& operands, AxisView view) {
  const In dy = operands.in[0];
  const In y = operands.in[1];
  const Out dx = operands.out[0];
  WarpForEach(operands.stream, view.lines(), [=] __device__(int64_t line) {
    const int64_t first = view.Offset(line, Lane());
    const int64_t end = view.Offset(line, view.extent);
    const int64_t step = kWarpSize * view.inner;
    float dot = 0;
    for (int64_t i = first; i < end; i += step) dot += Load(dy, i) * Load(y, i);
    dot = WarpSum(dot);
    for (int64_t i = first; i < end; i += step) Store(dx, i, Load(y, i) * (Load(dy, i) - dot));
  });
}

void LaunchCrossEntropySums(const Operands& operands, const CrossEntropyShape& shape) {
  const In logits = operands.in[0];
  const In labels = operands.in[1];
  const In shifts = operands.in[2];
  const Out sums = operands.out[0];
  const Out targets = operands.out[1];
  WarpForEach(operands.stream, shape.rows, [=] __device__(int64_t row) {
    const int64_t label = Load<int64_t>(labels, row);
    const float shift = Load(shifts, row);
    float sum = 0;
    float target = 0;
    for (int64_t v = Lane(); v < shape.classes; v += kWarpSize) {
      const float shifted = Load(logits, row * shape.classes + v) - shift;
      const float weight = WeightOf(shape, v, label);
      sum += std::exp(shifted);
      if (weight != 0) target += weight * shifted;
    }
    sum = WarpSum(sum);
    target = WarpSum(target);
    if (Lane() == 0) {
      Store(sums, row, sum);
      Store(targets, row, target);
    }
  });
}

void LaunchCrossEntropyGrad(const Operands& operands, const CrossEntropyShape& shape) {
  const In logits = operands.in[0];
  const In labels = operands.in[1];
  const In shifts = operands.in[2];
  const In d_sums = operands.in[3];
  const In d_targets = operands.in[4];
  const Out d_logits = operands.out[0];
  ThreadForEach(operands.stream, shape.rows * shape.classes, [=] __device__(int64_t i) {
    const int64_t row = i / shape.classes;
    const float weight = WeightOf(shape, i % shape.classes, Load<int64_t>(labels, row));
    const float exponential = std::exp(Load(logits, i) - Load(shifts, row));
    Store(d_logits, i, Load(d_sums, row) * exponential + Load(d_targets, row) * weight);
  });
}

}  // namespace partita::cuda
