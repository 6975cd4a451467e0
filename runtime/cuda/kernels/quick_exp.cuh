#pragma once

#include <cmath>

namespace partita::cuda {

inline constexpr float kLog2OfE = 1.44269504088896341F;

// One instruction. Results under 2^-126 become 0.
__device__ inline float QuickExp2(float x) {
#ifdef __CUDA_ARCH__
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
#else
  return exp2f(x);
#endif
}

// Two instructions, where std::exp takes about eight. It is for an x that is at most about 0, where
// its error grows only as its result vanishes.
__device__ inline float QuickExp(float x) { return QuickExp2(x * kLog2OfE); }

}  // namespace partita::cuda
