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

}  // namespace partita::cuda
