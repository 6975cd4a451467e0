#include "runtime/cuda/kernels/normalization.h"
#include "runtime/cuda/kernels/reduce.cuh"

namespace partita::cuda {
namespace {

// The whole warp calls this.
__device__ RowStatistics StatisticsOf(const LayerNormShape& shape, In x, int64_t row) {
  const int64_t first = row * shape.width;
  float mean = 0;
  if (!shape.rms) {
    for (int64_t i = Lane(); i < shape.width; i += kWarpSize) mean += Load(x, first + i);
    mean = WarpSum(mean) / shape.width;
  }
  float squares = 0;
  for (int64_t i = Lane(); i < shape.width; i += kWarpSize) {
    const float deviation = Load(x, first + i) - mean;
    squares += deviation * deviation;
  }
  return {mean, scalar::Rsqrt(WarpSum(squares) / shape.width + shape.epsilon)};
}

__device__ float Normalized(float value, RowStatistics statistics) {
  return (value - statistics.mean) * statistics.inverse_deviation;
}

}  // namespace

void LaunchLayerNorm(const Operands& operands, const LayerNormShape& shape) {
  const In x = operands.in[0];
  const In scale = operands.in[1];
  const In bias = operands.in[2];
  const Out y = operands.out[0];
  WarpForEach(operands.stream, shape.rows, [=] __device__(int64_t row) {
    const RowStatistics statistics = StatisticsOf(shape, x, row);
    for (int64_t i = Lane(); i < shape.width; i += kWarpSize) {
      const int64_t at = row * shape.width + i;
      const float scaled = Normalized(Load(x, at), statistics) * Load(scale, i);
      Store(y, at, bias.data == nullptr ? scaled : scaled + Load(bias, i));
    }
  });
}

void LaunchLayerNormGrad(const Operands& operands, const LayerNormShape& shape) {
  const In dy = operands.in[0];
  const In x = operands.in[1];
  const In scale = operands.in[2];
  const Out dx = operands.out[0];
  auto* statistics = static_cast<RowStatistics*>(operands.workspace);
  WarpForEach(operands.stream, shape.rows, [=] __device__(int64_t row) {
    const RowStatistics of_row = StatisticsOf(shape, x, row);
    if (Lane() == 0) statistics[row] = of_row;
  });

  const auto scale_term = [=] __device__(int64_t i, int64_t row) {
    const int64_t at = row * shape.width + i;
    return Load(dy, at) * Normalized(Load(x, at), statistics[row]);
  };
  const auto bias_term = [=] __device__(int64_t i, int64_t row) {
    return Load(dy, row * shape.width + i);
  };
  const ReductionGrid grid = shape.ColumnSums();
  void* parts = statistics + shape.rows;
  Reduce<float>(operands.stream, grid, Reduction::kSum, scale_term, operands.out[1], parts);
  Reduce<float>(operands.stream, grid, Reduction::kSum, bias_term, operands.out[2], parts);

  // Last, so that dx may take the place of an input.
  WarpForEach(operands.stream, shape.rows, [=] __device__(int64_t row) {
    const int64_t first = row * shape.width;
    const RowStatistics of_row = statistics[row];
    float mean = 0;
    float slope = 0;
    for (int64_t i = Lane(); i < shape.width; i += kWarpSize) {
      const float scaled = Load(dy, first + i) * Load(scale, i);
      mean += scaled;
      slope += scaled * Normalized(Load(x, first + i), of_row);
    }
    mean = shape.rms ? 0.0F : WarpSum(mean) / shape.width;
    slope = WarpSum(slope) / shape.width;
    for (int64_t i = Lane(); i < shape.width; i += kWarpSize) {
      const float scaled = Load(dy, first + i) * Load(scale, i);
      const float explained = mean + slope * Normalized(Load(x, first + i), of_row);
      Store(dx, first + i, (scaled - explained) * of_row.inverse_deviation);
    }
  });
}

}  // namespace partita::cuda
