#pragma once

#include <cstdint>

#include "graph/shape.h"

namespace partita::frontend {

inline constexpr int64_t kMaxOnnxNodes = 1'000'000;  // With functions inlined.
inline constexpr int kMaxOnnxRank = 16;
inline constexpr int kMaxOnnxElementsLog2 = 52;

// Throws InputError for a negative extent or a shape past the limits.
void RequireSaneShape(const Shape& shape);

}  // namespace partita::frontend
