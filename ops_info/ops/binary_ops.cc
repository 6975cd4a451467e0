#include <optional>

#include "ops_info/ops/elementwise.h"
#include "ops_info/ops/functions.h"

namespace partita {
namespace {

using enum ScalarOp;
using In = const ElementwiseOperands&;

constexpr ElementwiseRow::Range kAny;
constexpr ElementwiseRow::Range kPositive = {0.5, 2};

Value PassThrough(In v) { return v.dy; }

std::optional<double> ConstantScalar(Value x) {
  const Tensor& tensor = x.tensor();
  if (tensor.kind != TensorKind::kConstant || tensor.value.size() != 1) return std::nullopt;
  return tensor.value.ToDoubles()[0];
}

Value ZeroWhere(Value condition, Value x) { return Where(condition, ScalarLike(x, 0), x); }

Value IsZero(Value x) { return Binary("Equal", x, ScalarLike(x, 0)); }

Value PowBaseGradient(In v) {
  const std::optional<double> exponent = ConstantScalar(v.b);
  if (!exponent) {
    const Value slope = v.b * Binary("Pow", v.a, v.b - 1);
    return v.dy * ZeroWhere(IsZero(v.b), slope);
  }
  if (*exponent == 0) return {};
  if (*exponent == 1) return v.dy;
  if (*exponent == 0.5) return v.dy / (v.y * 2);
  const Value scaled = v.dy * *exponent;
  if (*exponent == 2) return scaled * v.a;
  if (*exponent == 3) return scaled * v.a * v.a;
  return scaled * Binary("Pow", v.a, ScalarLike(v.a, *exponent - 1));
}

Value PowExponentGradient(In v) {
  const Value not_negative = Binary("LessOrEqual", ScalarLike(v.b, 0), v.b);
  const Value is_flat = Binary("And", IsZero(v.a), not_negative);
  return v.dy * ZeroWhere(is_flat, v.y * Unary("Log", v.a));
}

// For the operand of Max or Min that loses where low < high. A tie gives each operand half.
Value WinnerGradient(In v, Value low, Value high) {
  const Value half = v.dy * 0.5;
  const Value shared = Where(Binary("Equal", v.a, v.b), half, v.dy);
  return ZeroWhere(Binary("Less", low, high), shared);
}

Value FirstIfLarger(In v) { return WinnerGradient(v, v.a, v.b); }
Value FirstIfSmaller(In v) { return WinnerGradient(v, v.b, v.a); }

// The remainder is a - quotient * b, however the quotient was rounded.
Value DivisorGradient(In v) { return v.dy * Unary("Round", (v.y - v.a) / v.b); }

// clang-format off
const bool kRegistered = RegisterElementwise({
    {kAdd, "a + b.", {PassThrough, PassThrough}},
    {kSub, "a - b.", {PassThrough, [](In v) { return -v.dy; }}},
    {kMul, "a times b.", {[](In v) { return v.dy * v.b; }, [](In v) { return v.dy * v.a; }}},
    {kDiv, "a / b. Integers truncate, and give 0 where b is 0.",
     {[](In v) { return v.dy / v.b; }, [](In v) { return v.dy * v.y / -v.b; }},
     Autocast::kFollow, {kAny, kPositive}},
    {kPow, "a to the power b.", {PowBaseGradient, PowExponentGradient},
     Autocast::kHigh, {kPositive, kAny}},
    {.op = kMax, .summary = "The larger of a and b; NaN if either is.",
     .gradients = {FirstIfLarger, FirstIfSmaller}, .smoothness = Smoothness::kKinked},
    {.op = kMin, .summary = "The smaller of a and b; NaN if either is.",
     .gradients = {FirstIfSmaller, FirstIfLarger}, .smoothness = Smoothness::kKinked},
    {kMod, "The remainder of a / b, with b's sign.", {PassThrough, DivisorGradient},
     Autocast::kFollow, {kAny, kPositive}},
    {kFMod, "The remainder of a / b, with a's sign.", {PassThrough, DivisorGradient},
     Autocast::kFollow, {kAny, kPositive}},
    {kEqual, "Whether a equals b."},
    {kLess, "Whether a is less than b."},
    {kLessOrEqual, "Whether a is at most b."},
    {kAnd, "Logical and."},
    {kOr, "Logical or."},
    {kXor, "Logical exclusive or."},
    {kReluGrad, "Relu's gradient, from dy and its output."},
    {kSigmoidGrad, "Sigmoid's gradient, from dy and its output."},
    {kTanhGrad, "Tanh's gradient, from dy and its output."},
    {kGeluGrad, "Gelu's gradient, from dy and its input."},
    {kGeluTanhGrad, "GeluTanh's gradient, from dy and its input."},
    {kSiluGrad, "Silu's gradient, from dy and its input."},
});
// clang-format on

}  // namespace
}  // namespace partita
