#pragma once

#include <cstdint>

#include "ops_info/ops/scalar_functions.h"
#include "runtime/cpu/simd/floats.h"

namespace partita::cpu::simd {

struct Source {
  ConstFloats values;
  bool repeated = false;  // One value serves every element.
};

// Applies a function to `size` elements of its sources. `out` may be one of them.
using Map = void (*)(const Source* sources, Floats out, int64_t size);

// Null for an operator that does not take floats to floats.
Map MapOf(ScalarOp op);

// Of (x, mean, scale, shift): (x - mean) * scale + shift.
Map NormalizeMap();
// Of (dy, x, mean, a, b, c): a * dy + b * (x - mean) + c.
Map NormalizeGradMap();

}  // namespace partita::cpu::simd
