#pragma once

#include <cstdint>

#include "runtime/cuda/kernels/operands.h"
#include "runtime/cuda/kernels/reduction.h"

namespace partita::cuda {

struct RowStatistics {
  float mean;
  float inverse_deviation;
};

struct LayerNormShape {
  int64_t rows = 0;
  int64_t width = 0;
  float epsilon = 0;
  bool rms = false;

  ReductionGrid ColumnSums() const { return ReductionGrid::For(width, rows, /*adjacent=*/false); }
  int64_t GradWorkspaceBytes() const {
    return rows * sizeof(RowStatistics) + ColumnSums().WorkspaceBytes();
  }
};

void LaunchLayerNorm(const Operands& operands, const LayerNormShape& shape);
void LaunchLayerNormGrad(const Operands& operands, const LayerNormShape& shape);

// `channels` views x along its channels. The two that sum need this grid's workspace.
inline ReductionGrid ChannelSums(AxisView channels) {
  return ReductionGrid::For(channels.extent, channels.lines(), /*adjacent=*/channels.inner > 1);
}

void LaunchSquaredDeviation(const Operands& operands, AxisView channels);
void LaunchBatchNormSums(const Operands& operands, AxisView channels);
void LaunchBatchNorm(const Operands& operands, AxisView channels, float epsilon);
void LaunchBatchNormGrad(const Operands& operands, AxisView channels);

}  // namespace partita::cuda
