// Transcendental functions of vectors, good to a few units in f32's last place. NaN gives NaN.
// The polynomials are minimax fits on the stated ranges.
#if defined(PARTITA_SIMD_MATH_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef PARTITA_SIMD_MATH_INL_H
#undef PARTITA_SIMD_MATH_INL_H
#else
#define PARTITA_SIMD_MATH_INL_H
#endif

#include <hwy/contrib/math/math-inl.h>

#include <numbers>

#include "runtime/cpu/simd/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace partita::cpu::simd::HWY_NAMESPACE {

// Coefficients go from the highest power down.
template <typename... Rest>
HWY_INLINE Vec Polynomial(Vec x, float first, Rest... rest) {
  Vec sum = Splat(first);
  ((sum = hn::MulAdd(sum, x, Splat(rest))), ...);
  return sum;
}

// Results below the least normal number become 0: subnormals stall some processors.
HWY_INLINE Vec Exponential(Vec x) {
  constexpr float kLeast = -87.33F;
  constexpr float kOverflows = 89;
  constexpr float kRounder = 0x1.8p23F;  // Adding it leaves the nearest integer in the low bits.
  constexpr float kLn2High = 0x1.63p-1F;
  constexpr float kLn2Low = std::numbers::ln2 - kLn2High;

  const auto underflows = hn::Lt(x, Splat(kLeast));
  x = hn::IfThenZeroElse(underflows, x);
  x = hn::IfThenElse(hn::Gt(x, Splat(kOverflows)), Splat(kOverflows), x);
  const Vec rounded = hn::MulAdd(x, Splat(std::numbers::log2e_v<float>), Splat(kRounder));
  const Vec n = rounded - Splat(kRounder);
  const Vec r = hn::NegMulAdd(n, Splat(kLn2Low), hn::NegMulAdd(n, Splat(kLn2High), x));
  // exp(r), for |r| <= ln(2) / 2.
  const Vec near = Polynomial(r, 0.0013814558F, 0.00836873613F, 0.041668389F, 0.166665211F,
                              0.49999994F, 1.0F, 1.0F);
#if HWY_TARGET <= HWY_AVX3
  return hn::IfThenZeroElse(underflows, hn::MulByFloorPow2(near, n));
#else
  // 2^n comes in two halves, as 2^128 is no float.
  const hn::RebindToSigned<Tag> ints;
  const auto whole = hn::BitCast(ints, rounded) - hn::BitCast(ints, Splat(kRounder));
  const auto half = hn::ShiftRight<1>(whole);
  const auto bias = hn::Set(ints, 127);
  const Vec first = hn::BitCast(kTag, hn::ShiftLeft<23>(half + bias));
  const Vec second = hn::BitCast(kTag, hn::ShiftLeft<23>(whole - half + bias));
  return hn::IfThenZeroElse(underflows, near * first * second);
#endif
}

HWY_INLINE Vec Logarithm(Vec x) {
  // Highway's logarithm is defined only for positive finite numbers.
  const auto ordinary = hn::And(hn::Gt(x, Splat(0)), hn::Lt(x, Splat(kInfinity)));
  const Vec result = hn::Log(kTag, x);
  if (HWY_LIKELY(hn::AllTrue(kTag, ordinary))) return result;
  const Vec special = hn::IfThenElse(hn::Eq(x, Splat(0)), Splat(-kInfinity), hn::Sqrt(x));
  return hn::IfThenElse(ordinary, result, special);
}

struct LogisticPoint {
  Vec value;
  Vec slope;  // value * (1 - value), without the cancellation.
};

HWY_INLINE LogisticPoint Logistic(Vec x) {
  const Vec odds = Exponential(hn::Neg(hn::Abs(x)));
  const Vec larger = Splat(1) / (Splat(1) + odds);
  const Vec smaller = odds * larger;
  return {hn::IfThenElse(hn::Lt(x, Splat(0)), smaller, larger), smaller * larger};
}

HWY_INLINE Vec HyperbolicTangent(Vec x) {
  const Vec size = hn::Abs(x);
  const Vec square = x * x;
  const Vec series = Polynomial(square, -0.00571703678F, 0.0206505787F, -0.0537434965F,
                                0.133314908F, -0.333332837F);
  const Vec near = hn::MulAdd(series * square, size, size);
  const Vec far = Splat(1) - Splat(2) / (Exponential(size + size) + Splat(1));
  return hn::CopySignToAbs(hn::IfThenElse(hn::Lt(size, Splat(0.625F)), near, far), x);
}

// The chance that a standard normal value exceeds `size`, over exp(-size^2 / 2), for 0 to 13.5.
HWY_INLINE Vec ScaledNormalTail(Vec size) {
  const Vec u = Splat(4) / (Splat(4) + size);
  return u * Polynomial(u, 0.0262956712F, -0.155637473F, 0.302078277F, -0.212750539F, 0.206698358F,
                        0.0307582691F, 0.104321986F, 0.0984327719F, 0.099802658F);
}

HWY_INLINE Vec Bell(Vec x) { return Exponential(Splat(-0.5F) * x * x); }

// The standard normal distribution function, given Bell(x).
HWY_INLINE Vec NormalCdf(Vec x, Vec bell) {
  const Vec tail = bell * ScaledNormalTail(hn::Abs(x));
  return hn::IfThenElse(hn::Lt(x, Splat(0)), tail, Splat(1) - tail);
}

HWY_INLINE Vec ErrorFunction(Vec x) {
  const Vec size = hn::Abs(x);
  const Vec square = x * x;
  const Vec near = size * Polynomial(square, 7.85385782e-05F, -0.000801019254F, 0.00518832775F,
                                     -0.026853811F, 0.112835854F, -0.37612626F, 1.12837911F);
  const Vec tail =
      Exponential(hn::Neg(square)) * ScaledNormalTail(size * Splat(std::numbers::sqrt2_v<float>));
  const Vec far = hn::NegMulAdd(Splat(2), tail, Splat(1));
  return hn::CopySignToAbs(hn::IfThenElse(hn::Lt(size, Splat(1)), near, far), x);
}

}  // namespace partita::cpu::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
