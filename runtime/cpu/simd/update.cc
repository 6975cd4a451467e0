#include "runtime/cpu/simd/update.h"

#include "runtime/cpu/simd/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "runtime/cpu/simd/update.cc"
#include <hwy/foreach_target.h>

#include "runtime/cpu/simd/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace partita::cpu::simd::HWY_NAMESPACE {
namespace {

// The compiler vectorises the shared rules, for each target.

void UpdateSgd(SgdStep<float> step, float* weight, float* velocity, const float* gradient,
               int64_t size) {
  if (velocity == nullptr) {
#pragma omp simd simdlen(kLanes)
    for (int64_t i = 0; i < size; ++i) step.Update(weight[i], gradient[i]);
  } else {
#pragma omp simd simdlen(kLanes)
    for (int64_t i = 0; i < size; ++i) step.Update(weight[i], velocity[i], gradient[i]);
  }
}

void UpdateAdamW(AdamWStep<float> step, float* weight, float* m, float* v, const float* gradient,
                 int64_t size) {
#pragma omp simd simdlen(kLanes)
  for (int64_t i = 0; i < size; ++i) step.Update(weight[i], m[i], v[i], gradient[i]);
}

}  // namespace
}  // namespace partita::cpu::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace partita::cpu::simd {

HWY_EXPORT(UpdateSgd);
void UpdateSgd(SgdStep<float> step, float* weight, float* velocity, const float* gradient,
               int64_t size) {
  HWY_DYNAMIC_DISPATCH(UpdateSgd)(step, weight, velocity, gradient, size);
}

HWY_EXPORT(UpdateAdamW);
void UpdateAdamW(AdamWStep<float> step, float* weight, float* m, float* v, const float* gradient,
                 int64_t size) {
  HWY_DYNAMIC_DISPATCH(UpdateAdamW)(step, weight, m, v, gradient, size);
}

}  // namespace partita::cpu::simd
#endif
