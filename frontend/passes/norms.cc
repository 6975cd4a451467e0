#include <cmath>

#include "frontend/passes/rules.h"
#include "ops_info/ops/functions.h"

namespace partita::frontend {
namespace {

// Each of these gives the operand of the form that it names, or an empty value.

Value SumOverRows(Value value, bool is_mean) {
  Scaled sum = AllScales(value);
  // A mean may drop its axis and get it back.
  for (int i = 0; i < 2; ++i) {
    if (const std::optional<Site> reshape = ProducerOf(sum.base, "Reshape")) {
      const Scaled inner = AllScales(reshape->inputs[0]);
      sum = {inner.base, sum.factor * inner.factor};
    }
  }
  const std::optional<Site> site = ProducerOf(sum.base, "ReduceSum");
  if (!site || sum.base.shape() != value.shape()) return {};
  const Value x = site->inputs[0];
  const bool is_last_axis = site->attributes.Ints("axes") == Shape{x.rank() - 1};
  return is_last_axis && Near(sum.factor * (is_mean ? x.dim(-1) : 1), 1) ? x : Value();
}

Value Square(Value value) {
  const std::optional<Site> site = ProducerOf(value);
  if (!site || site->inputs.size() != 2) return {};
  const bool squares = site->op == "Mul" ? site->inputs[0].id() == site->inputs[1].id()
                                         : site->op == "Pow" && IsScalar(site->inputs[1], 2);
  return squares ? site->inputs[0] : Value();
}

Value Root(Value value) {
  const std::optional<Site> site = ProducerOf(value);
  const bool is_root =
      site && (site->op == "Sqrt" || (site->op == "Pow" && IsScalar(site->inputs[1], 0.5)));
  return is_root ? site->inputs[0] : Value();
}

Value InverseRoot(Value value) {
  const std::optional<Site> site = ProducerOf(value);
  if (!site) return {};
  if (site->op == "Rsqrt" || (site->op == "Pow" && IsScalar(site->inputs[1], -0.5))) {
    return site->inputs[0];
  }
  if (site->op == "Reciprocal") return Root(site->inputs[0]);
  return site->op == "Div" && IsScalar(site->inputs[0], 1) ? Root(site->inputs[1]) : Value();
}

Value Centered(Value value) {
  const std::optional<Site> site = ProducerOf(value, "Sub");
  if (!site) return {};
  const Value x = SumOverRows(site->inputs[1], /*is_mean=*/true);
  return x && x.id() == site->inputs[0].id() ? x : Value();
}

// x / sqrt(radicand), which is the output of `site`, as a norm without a learned scale.
Replacement Normalize(const Site& site, Value x, Value radicand, bool by_mean) {
  if (x.shape() != site.outputs[0].shape()) return {};
  const std::optional<Site> sum = radicand ? ProducerOf(radicand, "Add") : std::nullopt;
  for (int i = 0; sum && i < 2; ++i) {
    const std::optional<double> epsilon = ScalarOf(sum->inputs[1 - i]);
    const Value squares = SumOverRows(sum->inputs[i], by_mean);
    const Value base = squares ? Square(squares) : Value();
    if (!(epsilon > 0) || !base || base.id() != x.id() || radicand.rank() != x.rank()) continue;
    const Value ones = Full(x.builder(), {x.dim(-1)}, 1, x.dtype());
    const auto width = static_cast<double>(x.dim(-1));
    if (!by_mean) return {RmsNorm(x, ones, *epsilon / width) * (1 / std::sqrt(width))};
    if (const Value raw = Centered(x)) return {LayerNorm(raw, ones, {}, *epsilon)};
    return {RmsNorm(x, ones, *epsilon)};
  }
  return {};
}

// Takes a following scale or bias into the norm.
Replacement Absorb(Rewriter& rewriter, const Site& site, Value normalized, Value vector) {
  const std::optional<Site> norm = ProducerOf(normalized, "LayerNorm");
  if (!norm || norm->inputs.size() != 2 || rewriter.IsShared(normalized)) return {};
  const int64_t width = normalized.dim(-1);
  if (SizeOf(vector) != width || vector.rank() == 0 || vector.dim(-1) != width ||
      vector.rank() > normalized.rank()) {
    return {};
  }
  if (site.op == "Mul" && IsScalar(norm->inputs[1], 1)) {
    return rewriter.Reapply(*norm, {norm->inputs[0], Reshape(vector, {width})});
  }
  if (site.op == "Add" && !norm->attributes.Flag("rms")) {
    return rewriter.Reapply(*norm, {norm->inputs[0], norm->inputs[1], Reshape(vector, {width})});
  }
  return {};
}

}  // namespace

Replacement RecognizeNorms(Rewriter& rewriter, const Site& site) {
  if (!IsFloat(site.outputs[0].dtype())) return {};
  if (site.op == "Div")
    return Normalize(site, site.inputs[0], Root(site.inputs[1]), /*by_mean=*/true);
  if (site.op != "Mul" && site.op != "Add") return {};
  for (int i = 0; i < 2; ++i) {
    Replacement norm = Absorb(rewriter, site, site.inputs[i], site.inputs[1 - i]);
    if (norm.empty() && site.op == "Mul") {
      norm = Normalize(site, site.inputs[i], InverseRoot(site.inputs[1 - i]), /*by_mean=*/true);
    }
    if (!norm.empty()) return norm;
  }
  return {};
}

Replacement RecognizeUnitNorms(Rewriter& rewriter, const Site& site) {
  if (!IsFloat(site.outputs[0].dtype())) return {};
  if (site.op == "Div")
    return Normalize(site, site.inputs[0], Root(site.inputs[1]), /*by_mean=*/false);
  Replacement norm;
  for (int i = 0; site.op == "Mul" && i < 2 && norm.empty(); ++i)
    norm = Normalize(site, site.inputs[i], InverseRoot(site.inputs[1 - i]), /*by_mean=*/false);
  return norm;
}

}  // namespace partita::frontend
