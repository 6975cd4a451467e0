#include "runtime/cpu/simd/map.h"

#include "runtime/cpu/simd/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "runtime/cpu/simd/map.cc"
#include <hwy/foreach_target.h>

#include "runtime/cpu/simd/math-inl.h"

HWY_BEFORE_NAMESPACE();
namespace partita::cpu::simd::HWY_NAMESPACE {
namespace {

// Each function below is the vector form of its namesake in scalar_functions.h.

template <ScalarOp kOp, typename... V>
Vec LaneByLane(V... operands) {
  Vec result = Splat(0);
  for (int lane = 0; lane < kLanes; ++lane) {
    result =
        hn::InsertLane(result, lane, ScalarFunction<kOp>()(hn::ExtractLane(operands, lane)...));
  }
  return result;
}

HWY_INLINE Vec Relu(Vec x) { return hn::IfThenZeroElse(hn::Lt(x, Splat(0)), x); }
HWY_INLINE Vec Sigmoid(Vec x) { return Logistic(x).value; }
HWY_INLINE Vec Tanh(Vec x) { return HyperbolicTangent(x); }
HWY_INLINE Vec Exp(Vec x) { return Exponential(x); }
HWY_INLINE Vec Log(Vec x) { return Logarithm(x); }
HWY_INLINE Vec Sqrt(Vec x) { return hn::Sqrt(x); }
HWY_INLINE Vec Rsqrt(Vec x) { return Splat(1) / hn::Sqrt(x); }
HWY_INLINE Vec Reciprocal(Vec x) { return Splat(1) / x; }
HWY_INLINE Vec Erf(Vec x) { return ErrorFunction(x); }
HWY_INLINE Vec Gelu(Vec x) { return x * NormalCdf(x, Bell(x)); }
HWY_INLINE Vec Silu(Vec x) { return x * Logistic(x).value; }
HWY_INLINE Vec Sin(Vec x) { return LaneByLane<ScalarOp::kSin>(x); }
HWY_INLINE Vec Cos(Vec x) { return LaneByLane<ScalarOp::kCos>(x); }
HWY_INLINE Vec Floor(Vec x) { return hn::Floor(x); }
HWY_INLINE Vec Ceil(Vec x) { return hn::Ceil(x); }
HWY_INLINE Vec Round(Vec x) { return hn::Round(x); }
HWY_INLINE Vec Neg(Vec x) { return hn::Neg(x); }
HWY_INLINE Vec Abs(Vec x) { return hn::Abs(x); }

HWY_INLINE Vec Sign(Vec x) {
  return hn::IfThenElseZero(hn::Gt(hn::Abs(x), Splat(0)), hn::CopySignToAbs(Splat(1), x));
}

HWY_INLINE Vec Softplus(Vec x) {
  return Relu(x) + hn::Log1p(kTag, Exponential(hn::Neg(hn::Abs(x))));
}

// (1 + tanh(u)) / 2 is the logistic function of 2u, which loses nothing for negative u.
HWY_INLINE LogisticPoint TanhCdf(Vec x) {
  constexpr double kSlope = 2 * scalar::kSqrt2OverPi;
  return Logistic(x * Polynomial(x * x, kSlope * scalar::kGeluCubic, kSlope));
}
HWY_INLINE Vec GeluTanh(Vec x) { return x * TanhCdf(x).value; }

HWY_INLINE Vec Add(Vec a, Vec b) { return a + b; }
HWY_INLINE Vec Sub(Vec a, Vec b) { return a - b; }
HWY_INLINE Vec Mul(Vec a, Vec b) { return a * b; }
HWY_INLINE Vec Div(Vec a, Vec b) { return a / b; }
HWY_INLINE Vec Max(Vec a, Vec b) { return MaxOrNaN(a, b); }
HWY_INLINE Vec Min(Vec a, Vec b) { return MinOrNaN(a, b); }
HWY_INLINE Vec Mod(Vec a, Vec b) { return LaneByLane<ScalarOp::kMod>(a, b); }
HWY_INLINE Vec FMod(Vec a, Vec b) { return LaneByLane<ScalarOp::kFMod>(a, b); }

// Norms and activations that are written out, and their gradients, raise to 1, 2 and 3.
HWY_INLINE Vec Pow(Vec base, Vec exponent) {
  const auto cubes = hn::Eq(exponent, Splat(3));
  const auto squares = hn::Or(cubes, hn::Eq(exponent, Splat(2)));
  const auto small = hn::Or(squares, hn::Eq(exponent, Splat(1)));
  const Vec product =
      base * hn::IfThenElse(squares, base, Splat(1)) * hn::IfThenElse(cubes, base, Splat(1));
  if (hn::AllTrue(kTag, small)) return product;
  return hn::IfThenElse(small, product, LaneByLane<ScalarOp::kPow>(base, exponent));
}

HWY_INLINE Vec ReluGrad(Vec dy, Vec y) { return hn::IfThenZeroElse(hn::Le(y, Splat(0)), dy); }
HWY_INLINE Vec SigmoidGrad(Vec dy, Vec y) { return dy * y * (Splat(1) - y); }
HWY_INLINE Vec TanhGrad(Vec dy, Vec y) { return dy * hn::NegMulAdd(y, y, Splat(1)); }

HWY_INLINE Vec GeluGrad(Vec dy, Vec x) {
  const Vec bell = Bell(x);
  return dy * hn::MulAdd(x * bell, Splat(0.5 * scalar::kSqrt2OverPi), NormalCdf(x, bell));
}

HWY_INLINE Vec GeluTanhGrad(Vec dy, Vec x) {
  constexpr double kSlope = 2 * scalar::kSqrt2OverPi;
  const LogisticPoint cdf = TanhCdf(x);
  const Vec slope = Polynomial(x * x, 3 * kSlope * scalar::kGeluCubic, kSlope);
  return dy * hn::MulAdd(x * cdf.slope, slope, cdf.value);
}

HWY_INLINE Vec SiluGrad(Vec dy, Vec x) {
  const LogisticPoint gate = Logistic(x);
  return dy * hn::MulAdd(x, gate.slope, gate.value);
}

HWY_INLINE Vec Normalize(Vec x, Vec mean, Vec scale, Vec shift) {
  return hn::MulAdd(x - mean, scale, shift);
}

HWY_INLINE Vec NormalizeGrad(Vec dy, Vec x, Vec mean, Vec a, Vec b, Vec c) {
  return hn::MulAdd(a, dy, hn::MulAdd(b, x - mean, c));
}

HWY_INLINE Vec RepeatedValue(const Source& source) {
  if (!source.repeated) return Splat(0);
  if (!IsHalf(source.values.dtype)) return Splat(*static_cast<const float*>(source.values.data));
  return hn::BroadcastLane<0>(LoadPart(source.values, 1));
}

template <auto kFunction, size_t... kIndex>
void Apply(const Source* given, Floats out, int64_t size) {
  // A copy, which the stores cannot alias, stays in registers.
  const Source sources[] = {
      {{given[kIndex].values.data, given[kIndex].values.dtype}, given[kIndex].repeated}...};
  const Vec repeats[] = {RepeatedValue(sources[kIndex])...};
  for (int64_t i = 0; i < size; i += kLanes) {
    Store(kFunction((sources[kIndex].repeated ? repeats[kIndex]
                                              : Load(sources[kIndex].values, i, size))...),
          out, i, size);
  }
}

Map MapOf(ScalarOp op) {
#define PARTITA_UNARY(name) \
  case ScalarOp::k##name: return Apply<name, 0>;
#define PARTITA_BINARY(name) \
  case ScalarOp::k##name: return Apply<name, 0, 1>;
  switch (op) {
    PARTITA_UNARY_FLOAT_OPS(PARTITA_UNARY)
    PARTITA_UNARY_NUMBER_OPS(PARTITA_UNARY)
    PARTITA_BINARY_NUMBER_OPS(PARTITA_BINARY)
    PARTITA_BINARY_FLOAT_OPS(PARTITA_BINARY)
    default: return nullptr;
  }
#undef PARTITA_UNARY
#undef PARTITA_BINARY
}

Map NormalizeMap() { return Apply<Normalize, 0, 1, 2, 3>; }
Map NormalizeGradMap() { return Apply<NormalizeGrad, 0, 1, 2, 3, 4, 5>; }

}  // namespace
}  // namespace partita::cpu::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace partita::cpu::simd {

HWY_EXPORT(MapOf);
Map MapOf(ScalarOp op) { return HWY_DYNAMIC_DISPATCH(MapOf)(op); }

HWY_EXPORT(NormalizeMap);
Map NormalizeMap() { return HWY_DYNAMIC_DISPATCH(NormalizeMap)(); }

HWY_EXPORT(NormalizeGradMap);
Map NormalizeGradMap() { return HWY_DYNAMIC_DISPATCH(NormalizeGradMap)(); }

}  // namespace partita::cpu::simd
#endif
