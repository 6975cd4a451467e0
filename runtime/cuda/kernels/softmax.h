#pragma once

#include <cstdint>

#include "runtime/cuda/kernels/operands.h"

namespace partita::cuda {

struct CrossEntropyShape {
  int64_t rows = 0;
  int64_t classes = 0;      // Those that this rank holds.
  int64_t first_class = 0;  // The global index of the first of them.
  float label_weight = 1;   // What the labelled class has on top of the base weight.
  float base_weight = 0;
};

void LaunchSoftmax(const Operands& operands, AxisView view);
void LaunchSoftmaxGrad(const Operands& operands, AxisView view);
void LaunchCrossEntropySums(const Operands& operands, const CrossEntropyShape& shape);
void LaunchCrossEntropyGrad(const Operands& operands, const CrossEntropyShape& shape);

}  // namespace partita::cuda
