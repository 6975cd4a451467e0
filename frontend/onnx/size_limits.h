#pragma once

#include <cstdint>

#include "graph/shape.h"

namespace partita::frontend {

inline constexpr int64_t kMaxOnnxNodes = 1'000'000;  // With functions inlined.
inline constexpr int kMaxOnnxRank = 16;
inline constexpr int kMaxOnnxElementsLog2 = 52;
inline constexpr int64_t kMaxOnnxParts = 100'000;  // Of one tensor, or of a list of settings.

// Throws InputError for a negative extent or a shape past the limits.
void RequireSaneShape(const Shape& shape);

}  // namespace partita::frontend
