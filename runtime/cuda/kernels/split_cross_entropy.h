#pragma once

// Cross-entropy over a rank's part of the classes. The ranks combine the maxima, and then the sums,
// so each of these is one pass over the logits, in which a block takes a row.

#include <cstdint>

#include "runtime/cuda/kernels/operands.h"
#include "runtime/cuda/kernels/softmax.h"

namespace partita::cuda {

// ReduceMax over the last axis.
void LaunchRowMaxima(const Operands& operands, int64_t rows, int width);
void LaunchSplitCrossEntropySums(const Operands& operands, const CrossEntropyShape& shape);
void LaunchSplitCrossEntropyGrad(const Operands& operands, const CrossEntropyShape& shape);

}  // namespace partita::cuda
