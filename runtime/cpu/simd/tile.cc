#include "runtime/cpu/simd/tile.h"

#include "runtime/cpu/simd/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "runtime/cpu/simd/tile.cc"
#include <hwy/foreach_target.h>

#include "runtime/cpu/simd/math-inl.h"

HWY_BEFORE_NAMESPACE();
namespace partita::cpu::simd::HWY_NAMESPACE {
namespace {

HWY_INLINE Vec VisibleScores(const float* scores, int64_t i, int64_t visible) {
  return Padded(hn::LoadU(kTag, scores + i), -kInfinity, i, visible);
}

void AbsorbScores(float* scores, int64_t visible, int64_t size, RunningSoftmax& softmax,
                  float* weighted, int64_t weighted_size) {
  Vec largest = Splat(softmax.largest);
  int64_t i = 0;
  for (; i < visible; i += kLanes) largest = hn::Max(largest, VisibleScores(scores, i, visible));
  for (; i < size; i += kLanes) hn::StoreU(Splat(0), kTag, scores + i);
  largest = hn::MaxOfLanes(kTag, largest);
  // While every score is -inf, any finite shift gives the right weights of 0.
  const Vec shift = hn::IfThenZeroElse(hn::Eq(largest, Splat(-kInfinity)), largest);

  Vec sum = Splat(0);
  for (i = 0; i < visible; i += kLanes) {
    const Vec weights = Exponential(VisibleScores(scores, i, visible) - shift);
    hn::StoreU(weights, kTag, scores + i);
    sum += weights;
  }
  const Vec correction = Exponential(Splat(softmax.largest) - shift);
  softmax = {hn::GetLane(largest),
             softmax.sum * hn::GetLane(correction) + hn::ReduceSum(kTag, sum)};
  for (i = 0; i < weighted_size; i += kLanes) {
    hn::StoreU(hn::LoadU(kTag, weighted + i) * correction, kTag, weighted + i);
  }
}

void BackpropagateScores(float* scores, float* gradient, const float* kept, int64_t visible,
                         int64_t size, float log_sum, float output_dot) {
  if (log_sum == -kInfinity) visible = 0;
  int64_t i = 0;
  for (; i < visible; i += kLanes) {
    const Vec factor = kept == nullptr ? Splat(1) : hn::LoadU(kTag, kept + i);
    const Vec probability = Exponential(VisibleScores(scores, i, visible) - Splat(log_sum));
    const Vec excess = hn::MulSub(hn::LoadU(kTag, gradient + i), factor, Splat(output_dot));
    hn::StoreU(Padded(probability * factor, 0, i, visible), kTag, scores + i);
    hn::StoreU(Padded(probability * excess, 0, i, visible), kTag, gradient + i);
  }
  for (; i < size; i += kLanes) {
    hn::StoreU(Splat(0), kTag, scores + i);
    hn::StoreU(Splat(0), kTag, gradient + i);
  }
}

float Dot(ConstFloats a, ConstFloats b, int64_t size) {
  return SumOver(size, [&](int64_t i) HWY_ATTR { return Load(a, i, size) * Load(b, i, size); });
}

}  // namespace
}  // namespace partita::cpu::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace partita::cpu::simd {

HWY_EXPORT(AbsorbScores);
void AbsorbScores(float* scores, int64_t visible, int64_t size, RunningSoftmax& softmax,
                  float* weighted, int64_t weighted_size) {
  HWY_DYNAMIC_DISPATCH(AbsorbScores)(scores, visible, size, softmax, weighted, weighted_size);
}

HWY_EXPORT(BackpropagateScores);
void BackpropagateScores(float* scores, float* gradient, const float* kept, int64_t visible,
                         int64_t size, float log_sum, float output_dot) {
  HWY_DYNAMIC_DISPATCH(BackpropagateScores)(scores, gradient, kept, visible, size, log_sum,
                                            output_dot);
}

HWY_EXPORT(Dot);
float Dot(ConstFloats a, ConstFloats b, int64_t size) {
  return HWY_DYNAMIC_DISPATCH(Dot)(a, b, size);
}

}  // namespace partita::cpu::simd
#endif
