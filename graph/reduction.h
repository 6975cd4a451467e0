#pragma once

#include <cstdint>

namespace partita {

// How the ranks' parts of a partial tensor combine into its value.
enum class Reduction : uint8_t { kSum, kMax, kMin };

}  // namespace partita
