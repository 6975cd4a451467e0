#pragma once

#include <cstdint>

#include "runtime/cuda/kernels/operands.h"

namespace partita::cuda {

// Element (r, c) goes from c * source_pitch + r to r * target_pitch + c.
struct TransposedPlane {
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t source_pitch = 0;
  int64_t target_pitch = 0;
};

// Copies `count` units of 1, 2, 4, 8 or 16 bytes, or as many planes of them if `plane` has rows.
struct UnitCopy {
  int64_t count = 0;
  int64_t unit_bytes = 1;
  Indexer source;
  Indexer target;
  TransposedPlane plane;
};

void LaunchCopy(cudaStream_t stream, const UnitCopy& copy, const void* source, void* target);
void LaunchFill(cudaStream_t stream, double value, Out target, int64_t count);

}  // namespace partita::cuda
