#pragma once

#include <cstdint>

#include "ops_info/ops/scalar_functions.h"
#include "runtime/cuda/kernels/operands.h"

namespace partita::cuda {

// Where each input holds the value for each of the output's `count` elements.
struct Broadcast {
  int64_t count = 0;
  Indexer inputs[3];
};

// Computes in the first input's arithmetic.
void LaunchScalarOp(const Operands& operands, const Broadcast& broadcast, ScalarOp op);
void LaunchWhere(const Operands& operands, const Broadcast& broadcast);
void LaunchCast(const Operands& operands, int64_t count);
// Cast and AddInto among floats of at most 32 bits: the input, plus the second if there is one.
void LaunchConvertFloats(const Operands& operands, int64_t count);
void LaunchDropout(const Operands& operands, int64_t count, const DropoutMask& mask);

}  // namespace partita::cuda
