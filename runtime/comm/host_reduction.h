#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "graph/dtype.h"
#include "graph/reduction.h"

namespace partita {

// Combines `count` elements of each part, first to last, into `result`, which may be one of the
// parts. 16-bit floats are combined in float32 and rounded once, NaN survives a maximum or a
// minimum, and the sum of booleans is their "or".
void ReduceParts(std::span<const std::byte* const> parts, std::byte* result, int64_t count,
                 DType dtype, Reduction reduction);

}  // namespace partita
