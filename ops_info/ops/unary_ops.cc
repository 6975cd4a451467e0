#include <numbers>

#include "ops_info/ops/elementwise.h"
#include "ops_info/ops/functions.h"

namespace partita {
namespace {

using enum ScalarOp;
using In = const ElementwiseOperands&;

constexpr ElementwiseRow::Range kPositive = {0.25, 4};

Value Zero(In) { return {}; }

Value ErfGradient(In v) {
  const Value slope = Unary("Exp", -(v.a * v.a)) * (2 * std::numbers::inv_sqrtpi);
  return v.dy * slope;
}

// Gradients read the output where they can: the next operator keeps it in any case.
// clang-format off
const bool kRegistered = RegisterElementwise({
    {.op = kRelu, .summary = "max(x, 0).",
     .gradients = {[](In v) { return Binary("ReluGrad", v.dy, v.y); }}, .smoothness = Smoothness::kKinked},
    {kSigmoid, "1 / (1 + exp(-x)).", {[](In v) { return Binary("SigmoidGrad", v.dy, v.y); }}},
    {kTanh, "The hyperbolic tangent.", {[](In v) { return Binary("TanhGrad", v.dy, v.y); }}},
    {kGelu, "x times the normal distribution function of x.",
     {[](In v) { return Binary("GeluGrad", v.dy, v.a); }}},
    {kGeluTanh, "Gelu, approximated with tanh.",
     {[](In v) { return Binary("GeluTanhGrad", v.dy, v.a); }}},
    {kSilu, "x times Sigmoid(x).", {[](In v) { return Binary("SiluGrad", v.dy, v.a); }}},
    {kSoftplus, "log(1 + exp(x)).", {[](In v) { return v.dy * Unary("Sigmoid", v.a); }},
     Autocast::kHigh},
    {kErf, "The error function.", {ErfGradient}},
    {kExp, "The exponential.", {[](In v) { return v.dy * v.y; }}, Autocast::kHigh},
    {kLog, "The natural logarithm.", {[](In v) { return v.dy / v.a; }},
     Autocast::kHigh, {kPositive}},
    {kSqrt, "The square root.", {[](In v) { return v.dy / (v.y * 2); }},
     Autocast::kHigh, {kPositive}},
    {kRsqrt, "1 / Sqrt(x).", {[](In v) { return v.dy * -0.5 * v.y * v.y * v.y; }},
     Autocast::kHigh, {kPositive}},
    {kReciprocal, "1 / x.", {[](In v) { return -v.dy * v.y * v.y; }},
     Autocast::kHigh, {kPositive}},
    {kSin, "The sine.", {[](In v) { return v.dy * Unary("Cos", v.a); }}, Autocast::kHigh},
    {kCos, "The cosine.", {[](In v) { return v.dy * -Unary("Sin", v.a); }}, Autocast::kHigh},
    {kNeg, "-x.", {[](In v) { return -v.dy; }}},
    {.op = kAbs, .summary = "The absolute value.",
     .gradients = {[](In v) { return v.dy * Unary("Sign", v.a); }}, .smoothness = Smoothness::kKinked},
    {.op = kSign, .summary = "-1, 0 or 1.",
     .gradients = {Zero}, .smoothness = Smoothness::kStepped},
    {.op = kFloor, .summary = "Rounds down.",
     .gradients = {Zero}, .smoothness = Smoothness::kStepped},
    {.op = kCeil, .summary = "Rounds up.",
     .gradients = {Zero}, .smoothness = Smoothness::kStepped},
    {.op = kRound, .summary = "Rounds to the nearest whole number, halves to the even one.",
     .gradients = {Zero}, .smoothness = Smoothness::kStepped},
    {kIsNaN, "Whether x is NaN."},
    {kIsInf, "Whether x is infinite."},
    {kNot, "Logical negation."},
});
// clang-format on

}  // namespace
}  // namespace partita
