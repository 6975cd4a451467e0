#include <numeric>

#include "frontend/passes/masks.h"
#include "frontend/passes/rules.h"
#include "ops_info/ops/functions.h"

namespace partita::frontend {
namespace {

constexpr int kMaxDepth = 8;

bool Rearranges(const Site& site) { return site.op == "Reshape" || site.op == "Transpose"; }

// Takes off positive scalar factors, also from behind operators that only move elements.
Scaled WithoutScale(Rewriter& rewriter, Value value, int depth) {
  const std::optional<Site> site = ProducerOf(value);
  if (!site || depth == 0) return {value};
  if (const std::optional<Scaled> outer = OuterScale(value); outer && outer->factor > 0) {
    const Scaled inner = WithoutScale(rewriter, outer->base, depth - 1);
    return {inner.base, inner.factor * outer->factor};
  }
  if (!Rearranges(*site) && site->op != "Expand") return {value};
  const Scaled inner = WithoutScale(rewriter, site->inputs[0], depth - 1);
  if (inner.base.id() == site->inputs[0].id()) return {value};
  return {rewriter.Reapply(*site, {inner.base})[0], inner.factor};
}

// How often the Expand behind `value` repeats each element.
int64_t Repeats(Value value) {
  std::optional<Site> site = ProducerOf(value);
  for (int depth = 0; depth < kMaxDepth && site && Rearranges(*site); ++depth) {
    site = ProducerOf(site->inputs[0]);
  }
  return site && site->op == "Expand" ? SizeOf(value) / SizeOf(site->inputs[0]) : 1;
}

// One head of each run of `group`, if the runs are broadcasts. The other rules find that out: once
// the runs have a dimension of their own, the Expand sinks to the end.
Value OneHeadPerGroup(Rewriter& rewriter, Value x, int64_t group) {
  const Shape fewer = {x.dim(0), x.dim(1), x.dim(2) / group, x.dim(3)};
  Shape grouped = {fewer[0], fewer[1], fewer[2], group, fewer[3]};
  const Value source = Unexpanded(rewriter.Settled(Reshape(x, grouped)));
  if (source.dim(3) != 1) return {};
  grouped[3] = 1;
  return Reshape(Expand(source, grouped), fewer);
}

Replacement Simplify(Rewriter& rewriter, const Site& site, bool finds_windows) {
  if (site.op != "Attention") return {};
  AttentionOptions options = AttentionOptionsOf(site.attributes, site.inputs);
  const Scaled query = WithoutScale(rewriter, site.inputs[0], kMaxDepth);
  const Scaled key = WithoutScale(rewriter, site.inputs[1], kMaxDepth);
  const Value value = site.inputs[2];
  if (query.base.id() != site.inputs[0].id() || key.base.id() != site.inputs[1].id()) {
    options.scale *= query.factor * key.factor;
    return {Attention(query.base, key.base, value, options)};
  }

  const int64_t group = std::gcd(value.dim(2), std::gcd(Repeats(key.base), Repeats(value)));
  if (group > 1) {
    const Value fewer_keys = OneHeadPerGroup(rewriter, key.base, group);
    const Value fewer_values = OneHeadPerGroup(rewriter, value, group);
    if (fewer_keys && fewer_values) {
      return {Attention(query.base, fewer_keys, fewer_values, options)};
    }
  }

  const std::optional<AttentionMask> mask =
      SimplifyMask({options.causal, options.bias, options.window}, query.base.dim(1), value.dim(1),
                   finds_windows);
  if (!mask) return {};
  options.causal = mask->causal;
  options.bias = mask->bias;
  options.window = mask->window;
  return {Attention(query.base, key.base, value, options)};
}

}  // namespace

Replacement SimplifyAttention(Rewriter& rewriter, const Site& site) {
  return Simplify(rewriter, site, /*finds_windows=*/true);
}

Replacement SimplifyAttentionButWindows(Rewriter& rewriter, const Site& site) {
  return Simplify(rewriter, site, /*finds_windows=*/false);
}

Replacement UnfuseAttention(Rewriter& rewriter, const Site& site) {
  if (site.op != "Attention") return {};
  return {UnfusedAttention(site.inputs[0], site.inputs[1], site.inputs[2],
                           AttentionOptionsOf(site.attributes, site.inputs))};
}

}  // namespace partita::frontend
