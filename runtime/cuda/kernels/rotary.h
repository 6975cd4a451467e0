#pragma once

#include <cstdint>

#include "runtime/cuda/kernels/elementwise.h"
#include "runtime/cuda/kernels/operands.h"

namespace partita::cuda {

void LaunchRotary(const Operands& operands, const Broadcast& broadcast, int64_t width,
                  bool adjoint);

struct TokenRotation {
  int64_t tokens = 0;
  int64_t positions = 0;  // They repeat, if all rows share them.
  int64_t heads = 0;
  int64_t width = 0;
  float amplitude = 1;
  bool adjoint = false;
};

void LaunchRotaryAt(const Operands& operands, const TokenRotation& rotation);

}  // namespace partita::cuda
