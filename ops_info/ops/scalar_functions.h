#pragma once

// What each elementwise operator does to one element. T is float, double or int64_t; the 16-bit
// types compute in float. Integer arithmetic wraps, and never traps.

#include <cmath>
#include <cstdint>
#include <optional>
#include <string_view>
#include <type_traits>

#include "ops_info/ops/host_device.h"

// For each X(Name) there is a registered operator "Name", a ScalarOp::kName and a scalar::Name.
// clang-format off
#define PARTITA_UNARY_FLOAT_OPS(X) /* float -> float */                                    \
  X(Relu) X(Sigmoid) X(Tanh) X(Exp) X(Log) X(Sqrt) X(Rsqrt) X(Reciprocal) X(Erf) X(Gelu)   \
  X(GeluTanh) X(Silu) X(Softplus) X(Sin) X(Cos) X(Floor) X(Ceil) X(Round)
#define PARTITA_UNARY_NUMBER_OPS(X) /* float or int64 -> the same */                       \
  X(Neg) X(Abs) X(Sign)
#define PARTITA_UNARY_TEST_OPS(X) /* float -> bool */                                      \
  X(IsNaN) X(IsInf)
#define PARTITA_UNARY_BOOL_OPS(X) /* bool -> bool */                                       \
  X(Not)
#define PARTITA_BINARY_NUMBER_OPS(X) /* two of float or int64 -> the same */               \
  X(Add) X(Sub) X(Mul) X(Div) X(Pow) X(Max) X(Min) X(Mod) X(FMod)
#define PARTITA_BINARY_FLOAT_OPS(X) /* two of float -> float */                            \
  X(ReluGrad) X(SigmoidGrad) X(TanhGrad) X(GeluGrad) X(GeluTanhGrad) X(SiluGrad)
#define PARTITA_COMPARISON_OPS(X) /* two of any type -> bool */                            \
  X(Equal) X(Less) X(LessOrEqual)
#define PARTITA_BINARY_BOOL_OPS(X) /* two of bool -> bool */                               \
  X(And) X(Or) X(Xor)

#define PARTITA_UNARY_OPS(X)                                                               \
  PARTITA_UNARY_FLOAT_OPS(X) PARTITA_UNARY_NUMBER_OPS(X) PARTITA_UNARY_TEST_OPS(X)         \
  PARTITA_UNARY_BOOL_OPS(X)
#define PARTITA_BINARY_OPS(X)                                                              \
  PARTITA_BINARY_NUMBER_OPS(X) PARTITA_BINARY_FLOAT_OPS(X) PARTITA_COMPARISON_OPS(X)       \
  PARTITA_BINARY_BOOL_OPS(X)
#define PARTITA_SCALAR_OPS(X) PARTITA_UNARY_OPS(X) PARTITA_BINARY_OPS(X)
// clang-format on

namespace partita {

enum class ScalarOp : uint8_t {
#define PARTITA_ENUMERATOR(name) k##name,
  PARTITA_SCALAR_OPS(PARTITA_ENUMERATOR)
#undef PARTITA_ENUMERATOR
};

std::string_view NameOf(ScalarOp op);
// Nothing for a name that is not in the lists above, such as Where or Cast.
std::optional<ScalarOp> ScalarOpNamed(std::string_view name);

namespace scalar {

inline constexpr double kInverseSqrt2 = 0.70710678118654752440;
inline constexpr double kSqrt2OverPi = 0.79788456080286535588;
inline constexpr double kGeluCubic = 0.044715;

#define PARTITA_SCALAR  \
  template <typename T> \
  PARTITA_HOST_DEVICE

// The type whose arithmetic is T's, but defined on overflow.
template <typename T>
using Wrapping = std::conditional_t<std::is_integral_v<T>, uint64_t, T>;

PARTITA_SCALAR bool IsNaN(T x) { return std::isnan(x); }
PARTITA_SCALAR bool IsInf(T x) { return std::isinf(x); }
PARTITA_SCALAR bool Equal(T a, T b) { return a == b; }
PARTITA_SCALAR bool Less(T a, T b) { return a < b; }
PARTITA_SCALAR bool LessOrEqual(T a, T b) { return a <= b; }
PARTITA_SCALAR bool Not(T x) { return x == 0; }
PARTITA_SCALAR bool And(T a, T b) { return a != 0 && b != 0; }
PARTITA_SCALAR bool Or(T a, T b) { return a != 0 || b != 0; }
PARTITA_SCALAR bool Xor(T a, T b) { return (a != 0) != (b != 0); }

PARTITA_SCALAR T Neg(T x) { return T(-Wrapping<T>(x)); }
PARTITA_SCALAR T Sign(T x) { return T(int{x > 0} - int{x < 0}); }
PARTITA_SCALAR T Add(T a, T b) { return T(Wrapping<T>(a) + Wrapping<T>(b)); }
PARTITA_SCALAR T Sub(T a, T b) { return T(Wrapping<T>(a) - Wrapping<T>(b)); }
PARTITA_SCALAR T Mul(T a, T b) { return T(Wrapping<T>(a) * Wrapping<T>(b)); }
// A NaN on either side gives NaN.
// NOLINTBEGIN(misc-redundant-expression)
PARTITA_SCALAR T Max(T a, T b) { return a > b || a != a ? a : b; }
PARTITA_SCALAR T Min(T a, T b) { return a < b || a != a ? a : b; }
// NOLINTEND(misc-redundant-expression)

PARTITA_SCALAR T Abs(T x) {
  if constexpr (std::is_integral_v<T>) {
    return x < 0 ? Neg(x) : x;
  } else {
    return std::fabs(x);
  }
}

// Integers truncate, and give 0 for a divisor of 0.
PARTITA_SCALAR T Div(T a, T b) {
  if constexpr (std::is_integral_v<T>) {
    if (b == 0 || b == -1) return Mul(a, b);
  }
  return a / b;
}

// The remainder with the dividend's sign.
PARTITA_SCALAR T FMod(T a, T b) {
  if constexpr (std::is_integral_v<T>) {
    return b == 0 || b == -1 ? 0 : a % b;
  } else {
    return std::fmod(a, b);
  }
}

// The remainder with the divisor's sign.
PARTITA_SCALAR T Mod(T a, T b) {
  const T rest = FMod(a, b);
  return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}

PARTITA_SCALAR T Pow(T base, T exponent) {
  if constexpr (std::is_integral_v<T>) {
    if (exponent < 0 && base != 1 && base != -1) return 0;
    T result = 1;
    for (auto bits = static_cast<uint64_t>(exponent); bits != 0; bits >>= 1) {
      if ((bits & 1) != 0) result = Mul(result, base);
      base = Mul(base, base);
    }
    return result;
  } else {
    return std::pow(base, exponent);
  }
}

PARTITA_SCALAR T Relu(T x) { return x < 0 ? T(0) : x; }
PARTITA_SCALAR T Sigmoid(T x) { return 1 / (1 + std::exp(-x)); }
PARTITA_SCALAR T Tanh(T x) { return std::tanh(x); }
PARTITA_SCALAR T Exp(T x) { return std::exp(x); }
PARTITA_SCALAR T Log(T x) { return std::log(x); }
PARTITA_SCALAR T Sqrt(T x) { return std::sqrt(x); }
PARTITA_SCALAR T Rsqrt(T x) { return 1 / std::sqrt(x); }
PARTITA_SCALAR T Reciprocal(T x) { return 1 / x; }
PARTITA_SCALAR T Erf(T x) { return std::erf(x); }
PARTITA_SCALAR T Silu(T x) { return x * Sigmoid(x); }
PARTITA_SCALAR T Softplus(T x) { return Relu(x) + std::log1p(std::exp(-std::fabs(x))); }
PARTITA_SCALAR T Sin(T x) { return std::sin(x); }
PARTITA_SCALAR T Cos(T x) { return std::cos(x); }
PARTITA_SCALAR T Floor(T x) { return std::floor(x); }
PARTITA_SCALAR T Ceil(T x) { return std::ceil(x); }
// Halves go to the even neighbour.
PARTITA_SCALAR T Round(T x) { return std::nearbyint(x); }

PARTITA_SCALAR T NormalCdf(T x) { return T(0.5) * (1 + std::erf(x * T(kInverseSqrt2))); }
PARTITA_SCALAR T Gelu(T x) { return x * NormalCdf(x); }

// The approximation of erf(x / sqrt(2)) inside GeluTanh.
PARTITA_SCALAR T TanhErf(T x) {
  return std::tanh(T(kSqrt2OverPi) * x * (1 + T(kGeluCubic) * x * x));
}
PARTITA_SCALAR T GeluTanh(T x) { return T(0.5) * x * (1 + TanhErf(x)); }

// Gradients, from the activation's output y or its input x.
PARTITA_SCALAR T ReluGrad(T dy, T y) { return y <= 0 ? T(0) : dy; }
PARTITA_SCALAR T SigmoidGrad(T dy, T y) { return dy * y * (1 - y); }
PARTITA_SCALAR T TanhGrad(T dy, T y) { return dy * (1 - y * y); }

PARTITA_SCALAR T GeluGrad(T dy, T x) {
  const T density = T(0.5 * kSqrt2OverPi) * std::exp(T(-0.5) * x * x);
  return dy * (NormalCdf(x) + x * density);
}

PARTITA_SCALAR T GeluTanhGrad(T dy, T x) {
  const T t = TanhErf(x);
  const T slope = T(kSqrt2OverPi) * (1 + T(3 * kGeluCubic) * x * x);
  return dy * T(0.5) * (1 + t + x * (1 - t * t) * slope);
}

PARTITA_SCALAR T SiluGrad(T dy, T x) {
  const T s = Sigmoid(x);
  return dy * s * (1 + x * (1 - s));
}

#undef PARTITA_SCALAR

}  // namespace scalar

// An operator's function as a type, for kernels that are templates: ScalarFunction<op>()(a, b).
template <ScalarOp kOp>
struct ScalarFunction;

#define PARTITA_SPECIALIZE(name)                        \
  template <>                                           \
  struct ScalarFunction<ScalarOp::k##name> {            \
    template <typename... T>                            \
    PARTITA_HOST_DEVICE auto operator()(T... x) const { \
      return scalar::name(x...);                        \
    }                                                   \
  };
PARTITA_SCALAR_OPS(PARTITA_SPECIALIZE)
#undef PARTITA_SPECIALIZE

}  // namespace partita
