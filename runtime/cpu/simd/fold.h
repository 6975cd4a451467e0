#pragma once

#include <cstdint>

#include "runtime/cpu/simd/floats.h"

namespace partita::cpu::simd {

enum class Fold : uint8_t {
  kSum,
  kMax,  // NaN if any element is, and so for kMin.
  kMin,
  kWeightedDeviation,  // The sum of weight * (x - mean).
};

struct Terms {
  ConstFloats x;
  // Only for kWeightedDeviation.
  ConstFloats weights;  // Null for x - mean again.
  const float* mean = nullptr;
};

// Folds `size` terms, which have one mean, into one value.
double FoldRun(Fold fold, const Terms& terms, int64_t size);

// Folds each of `size` terms, which have a mean each, into its own total; and so for each
// of `rows` rows, which are `stride` elements apart.
void FoldEach(Fold fold, const Terms& terms, float* totals, int64_t size, int64_t rows = 1,
              int64_t stride = 0);

// In f64 throughout, where no f32's square overflows.
double SumOfSquares(const float* x, int64_t size);

}  // namespace partita::cpu::simd
