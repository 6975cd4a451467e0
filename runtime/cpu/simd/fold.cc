#include "runtime/cpu/simd/fold.h"

#include "runtime/cpu/simd/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "runtime/cpu/simd/fold.cc"
#include <hwy/foreach_target.h>

#include "runtime/cpu/simd/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace partita::cpu::simd::HWY_NAMESPACE {
namespace {

HWY_INLINE Vec WeightedDeviation(const Terms& terms, Vec mean, int64_t i, int64_t size) {
  const Vec deviation = Load(terms.x, i, size) - mean;
  return deviation * (terms.weights.data == nullptr ? deviation : Load(terms.weights, i, size));
}

// The largest of x * sign.
float Largest(ConstFloats x, float sign, int64_t size) {
  Vec largest = Splat(-kInfinity);
  auto undefined = hn::MaskFalse(kTag);
  for (int64_t i = 0; i < size; i += kLanes) {
    const Vec value = Padded(Load(x, i, size) * Splat(sign), -kInfinity, i, size);
    largest = hn::Max(largest, value);
    undefined = hn::Or(undefined, hn::IsNaN(value));
  }
  return hn::AllFalse(kTag, undefined) ? hn::ReduceMax(kTag, largest)
                                       : std::numeric_limits<float>::quiet_NaN();
}

double FoldRun(Fold fold, const Terms& terms, int64_t size) {
  switch (fold) {
    case Fold::kSum:
      return SumOver(size, [&](int64_t i) HWY_ATTR { return Load(terms.x, i, size); });
    case Fold::kMax: return Largest(terms.x, 1, size);
    case Fold::kMin: return -Largest(terms.x, -1, size);
    default:
      return SumOver(size, [&](int64_t i) HWY_ATTR {
        return WeightedDeviation(terms, Splat(*terms.mean), i, size);
      });
  }
}

template <Fold kFold>
void FoldRows(Terms terms, float* totals, int64_t size, int64_t rows, int64_t stride) {
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t i = 0; i < size; i += kLanes) {
      Vec total = Load({totals}, i, size);
      switch (kFold) {
        case Fold::kSum: total += Load(terms.x, i, size); break;
        case Fold::kMax: total = MaxOrNaN(total, Load(terms.x, i, size)); break;
        case Fold::kMin: total = MinOrNaN(total, Load(terms.x, i, size)); break;
        default: total += WeightedDeviation(terms, Load({terms.mean}, i, size), i, size);
      }
      Store(total, {totals}, i, size);
    }
    terms.x = terms.x + stride;
    if (terms.weights.data != nullptr) terms.weights = terms.weights + stride;
  }
}

void FoldEach(Fold fold, const Terms& terms, float* totals, int64_t size, int64_t rows,
              int64_t stride) {
  switch (fold) {
    case Fold::kSum: return FoldRows<Fold::kSum>(terms, totals, size, rows, stride);
    case Fold::kMax: return FoldRows<Fold::kMax>(terms, totals, size, rows, stride);
    case Fold::kMin: return FoldRows<Fold::kMin>(terms, totals, size, rows, stride);
    default: return FoldRows<Fold::kWeightedDeviation>(terms, totals, size, rows, stride);
  }
}

double SumOfSquares(const float* x, int64_t size) {
  const hn::Repartition<double, Tag> wide;
  auto lower_sum = hn::Zero(wide);
  auto upper_sum = hn::Zero(wide);
  for (int64_t i = 0; i < size; i += kLanes) {
    const Vec value = Load({x}, i, size);
    const auto lower = hn::PromoteLowerTo(wide, value);
    const auto upper = hn::PromoteUpperTo(wide, value);
    lower_sum = hn::MulAdd(lower, lower, lower_sum);
    upper_sum = hn::MulAdd(upper, upper, upper_sum);
  }
  return hn::ReduceSum(wide, lower_sum + upper_sum);
}

}  // namespace
}  // namespace partita::cpu::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace partita::cpu::simd {

HWY_EXPORT(FoldRun);
double FoldRun(Fold fold, const Terms& terms, int64_t size) {
  return HWY_DYNAMIC_DISPATCH(FoldRun)(fold, terms, size);
}

HWY_EXPORT(FoldEach);
void FoldEach(Fold fold, const Terms& terms, float* totals, int64_t size, int64_t rows,
              int64_t stride) {
  HWY_DYNAMIC_DISPATCH(FoldEach)(fold, terms, totals, size, rows, stride);
}

HWY_EXPORT(SumOfSquares);
double SumOfSquares(const float* x, int64_t size) {
  return HWY_DYNAMIC_DISPATCH(SumOfSquares)(x, size);
}

}  // namespace partita::cpu::simd
#endif
