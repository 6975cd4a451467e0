#include <algorithm>
#include <array>

#include "frontend/passes/rules.h"
#include "ops_info/ops/functions.h"
#include "ops_info/ops/scalar_functions.h"

namespace partita::frontend {
namespace {

// Coefficients, from the constant term up.
using Cubic = std::array<double, 4>;

constexpr int kMaxDepth = 6;

std::optional<Cubic> Product(const Cubic& a, const Cubic& b) {
  Cubic product{};
  for (size_t i = 0; i < a.size(); ++i) {
    for (size_t j = 0; j < b.size(); ++j) {
      if (a[i] == 0 || b[j] == 0) continue;
      if (i + j >= product.size()) return std::nullopt;
      product[i + j] += a[i] * b[j];
    }
  }
  return product;
}

// `value` as a polynomial in `x`, however it is bracketed.
std::optional<Cubic> PolynomialIn(Value x, Value value, int depth = kMaxDepth) {
  if (value.id() == x.id()) return Cubic{0, 1};
  if (const std::optional<double> scalar = ScalarOf(value)) return Cubic{*scalar};
  const std::optional<Site> site = ProducerOf(value);
  if (!site || site->inputs.size() != 2 || !IsElementwise(site->op) || depth == 0) {
    return std::nullopt;
  }
  std::optional<Cubic> a = PolynomialIn(x, site->inputs[0], depth - 1);
  const std::optional<Cubic> b = a ? PolynomialIn(x, site->inputs[1], depth - 1) : std::nullopt;
  if (!b) return std::nullopt;
  const std::optional<double> scalar = ScalarOf(site->inputs[1]);
  if (site->op == "Mul") return Product(*a, *b);
  if (site->op == "Div" && scalar) return Product(*a, {1 / *scalar});
  if (site->op == "Pow" && scalar == 3) {
    const std::optional<Cubic> square = Product(*a, *a);
    return square ? Product(*square, *a) : std::nullopt;
  }
  if (site->op == "Pow" && scalar == 2) return Product(*a, *a);
  if (site->op != "Add") return std::nullopt;
  for (size_t i = 0; i < a->size(); ++i) (*a)[i] += (*b)[i];
  return a;
}

bool IsPolynomial(Value x, Value value, const Cubic& wanted) {
  const std::optional<Cubic> found = PolynomialIn(x, value);
  return found && std::ranges::equal(*found, wanted, Near);
}

// The operator f for which x * gate = f(x) * factor.
struct Gate {
  std::string_view op;
  double factor = 1;
};

std::optional<Gate> GateOf(Value x, Value gate) {
  const Scaled outer = AllScales(gate);
  const std::optional<Site> site = ProducerOf(outer.base);
  if (!site) return std::nullopt;
  if (site->op == "Sigmoid" && site->inputs[0].id() == x.id()) return Gate{"Silu", outer.factor};
  if (site->op != "Add") return std::nullopt;
  for (int i = 0; i < 2; ++i) {
    const Scaled term = AllScales(site->inputs[i]);
    const std::optional<Site> curve = ProducerOf(term.base);
    if (!curve || !IsScalar(site->inputs[1 - i], term.factor)) continue;
    const double factor = 2 * outer.factor * term.factor;
    if (curve->op == "Erf" && IsPolynomial(x, curve->inputs[0], {0, scalar::kInverseSqrt2})) {
      return Gate{"Gelu", factor};
    }
    constexpr double kSlope = scalar::kSqrt2OverPi;
    if (curve->op == "Tanh" &&
        IsPolynomial(x, curve->inputs[0], {0, kSlope, 0, kSlope * scalar::kGeluCubic})) {
      return Gate{"GeluTanh", factor};
    }
  }
  return std::nullopt;
}

}  // namespace

Replacement RecognizeActivations(Rewriter& rewriter, const Site& site) {
  if (site.op != "Mul" || !IsFloat(site.outputs[0].dtype())) return {};
  for (int i = 0; i < 2; ++i) {
    // A half that is applied afterwards cancels the factor of 2 that is left here.
    const Scaled plain{site.inputs[i]};
    for (const Scaled& x : {plain, OuterScale(plain.base).value_or(plain)}) {
      if (x.base.shape() != site.outputs[0].shape()) continue;
      if (const std::optional<Gate> gate = GateOf(x.base, site.inputs[1 - i])) {
        return {Unary(gate->op, x.base) * (gate->factor * x.factor)};
      }
    }
  }
  return {};
}

}  // namespace partita::frontend
