#pragma once

#include <cstdint>

#include "ops_info/ops/optimizer_math.h"

namespace partita::cpu::simd {

// `velocity` may be null.
void UpdateSgd(SgdStep<float> step, float* weight, float* velocity, const float* gradient,
               int64_t size);

void UpdateAdamW(AdamWStep<float> step, float* weight, float* m, float* v, const float* gradient,
                 int64_t size);

}  // namespace partita::cpu::simd
