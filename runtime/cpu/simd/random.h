#pragma once

#include <cstdint>

#include "runtime/cpu/simd/floats.h"

namespace partita::cpu::simd {

// The arguments of Keep, in philox.h, but for the index.
struct DropoutMask {
  uint64_t seed = 0;
  uint64_t step = 0;
  uint64_t stream = 0;
  double rate = 0;
};

// y = x / (1 - rate) where the mask keeps an element, and 0 elsewhere, for `size` elements from the
// global index `first`. A null `x` stands for ones.
void Drop(const DropoutMask& mask, uint64_t first, ConstFloats x, Floats y, int64_t size);

}  // namespace partita::cpu::simd
