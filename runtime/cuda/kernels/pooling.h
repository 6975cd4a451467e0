#pragma once

#include <cstdint>

#include "runtime/cuda/kernels/operands.h"

namespace partita::cuda {

// Always three spatial dimensions, of which the first may be trivial.
struct PoolShape {
  struct Dim {
    int64_t input = 1;
    int64_t output = 1;
    int64_t kernel = 1;
    int64_t stride = 1;
    int64_t dilation = 1;
    int64_t pad = 0;
  };

  int64_t planes = 0;  // Batch times channels.
  int64_t channels = 1;
  Dim dims[3];

  int64_t inputs() const { return planes * dims[0].input * dims[1].input * dims[2].input; }
  int64_t outputs() const { return planes * dims[0].output * dims[1].output * dims[2].output; }
};

void LaunchMaxPool(const Operands& operands, const PoolShape& shape);
// Its workspace holds an int64 for each of the pool's outputs.
void LaunchMaxPoolGrad(const Operands& operands, const PoolShape& shape);
void LaunchSumPool(const Operands& operands, const PoolShape& shape);
void LaunchSumPoolGrad(const Operands& operands, const PoolShape& shape);

}  // namespace partita::cuda
