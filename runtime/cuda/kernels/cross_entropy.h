#pragma once

#include <cstdint>

#include "runtime/cuda/kernels/operands.h"

namespace partita::cuda {

struct LogitRows {
  int64_t rows = 0;
  int pitch = 0;  // The classes and their padding.
  int classes = 0;
  float label_weight = 1;  // What the labelled class has on top of the base weight.
  float base_weight = 0;
};

// A block reads a row for its sums, and at once again, from the cache, to write its gradient.
void LaunchFusedCrossEntropy(const Operands& operands, const LogitRows& rows, int multiprocessors);

}  // namespace partita::cuda
