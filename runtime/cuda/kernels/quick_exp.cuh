#pragma once

#include <cmath>

namespace partita::cuda {

// Two instructions, where std::exp takes about eight. It is for an x that is at most about 0, where
// its error grows only as its result vanishes.
__device__ inline float QuickExp(float x) { return exp2f(x * 1.44269504088896341F); }

}  // namespace partita::cuda
