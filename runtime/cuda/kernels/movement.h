#pragma once

#include <cstdint>

#include "runtime/cuda/kernels/operands.h"

namespace partita::cuda {

// Copies `count` units of 1, 2, 4, 8 or 16 bytes.
struct UnitCopy {
  int64_t count = 0;
  int64_t unit_bytes = 1;
  Indexer source;
  Indexer target;
};

void LaunchCopy(cudaStream_t stream, const UnitCopy& copy, const void* source, void* target);
void LaunchFill(cudaStream_t stream, double value, Out target, int64_t count);

}  // namespace partita::cuda
