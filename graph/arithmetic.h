#pragma once

#include <cstdint>

namespace partita {

// Both are for a first argument of 0 or more, and a second above 0.
constexpr int64_t CeilDiv(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t RoundUp(int64_t a, int64_t multiple) { return CeilDiv(a, multiple) * multiple; }

}  // namespace partita
