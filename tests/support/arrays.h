#pragma once

#include <gtest/gtest.h>

#include <cstdint>

#include "graph/array.h"

namespace partita {

// Uniform in [low, high], and the same for the same seed. Integers include both ends.
Array RandomArray(const TensorType& type, uint64_t seed, double low = -1, double high = 1);

// Whether the types are equal and each float is within tolerance * (1 + |expected|). Integers must
// be equal, as must infinities and NaNs. A failure names the first element that differs.
testing::AssertionResult ArraysNear(const Array& actual, const Array& expected, double tolerance);

// A tolerance for one kernel's result: a few roundings to `dtype`.
double ToleranceOf(DType dtype);

}  // namespace partita
