#pragma once

#include <cstdint>

#include "runtime/cuda/kernels/operands.h"

namespace partita::cuda {

// Operands are [batch, spatial..., channels], always with three spatial dimensions, of which the
// first may be trivial.
struct PoolShape {
  struct Dim {
    int input = 1;
    int output = 1;
    int kernel = 1;
    int stride = 1;
    int dilation = 1;
    int pad = 0;
  };

  int64_t batch = 0;
  int64_t channels = 0;
  Dim dims[3];

  int64_t inputs() const {
    return batch * channels * dims[0].input * dims[1].input * dims[2].input;
  }
  int64_t outputs() const {
    return batch * channels * dims[0].output * dims[1].output * dims[2].output;
  }
};

void LaunchMaxPool(const Operands& operands, const PoolShape& shape);
int64_t MaxPoolGradWorkspaceBytes(const PoolShape& shape, DType dtype);
void LaunchMaxPoolGrad(const Operands& operands, const PoolShape& shape);
void LaunchSumPool(const Operands& operands, const PoolShape& shape);
void LaunchSumPoolGrad(const Operands& operands, const PoolShape& shape);

}  // namespace partita::cuda
