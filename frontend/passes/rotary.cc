#include "frontend/passes/rules.h"
#include "ops_info/ops/functions.h"

namespace partita::frontend {
namespace {

// The tensor of which `value` is the first (0) or second (1) half along the last axis.
Value HalfOf(Value value, int half) {
  const std::optional<Part> part = PartOf(value);
  const bool matches = part && part->axis == value.rank() - 1 && part->step == 1 &&
                       2 * part->count == part->whole.dim(-1) && part->start == half * part->count;
  return matches ? part->whole : Value();
}

// The x of rotate_half(x).
Value HalfRotated(Value value) {
  const std::optional<Site> concat = ProducerOf(value, "Concat");
  if (!concat || concat->inputs.size() != 2 || concat->attributes.Int("axis") != value.rank() - 1) {
    return {};
  }
  const std::optional<Site> negation = ProducerOf(concat->inputs[0], "Neg");
  const Value x = negation ? HalfOf(negation->inputs[0], 1) : Value();
  const Value other = HalfOf(concat->inputs[1], 0);
  return x && other && x.id() == other.id() ? x : Value();
}

// What `x` is multiplied by in `product`.
Value CofactorOf(Value x, Value product) {
  const std::optional<Site> site = ProducerOf(product, "Mul");
  for (int i = 0; site && i < 2; ++i) {
    if (site->inputs[i].id() == x.id()) return site->inputs[1 - i];
  }
  return {};
}

Value TableFor(Value x, Value table) {
  table = WithRank(table, x.rank());
  Shape shape = table.shape();
  shape.back() = x.dim(-1);
  return Expand(table, shape);
}

}  // namespace

Replacement RecognizeRotary(Rewriter& rewriter, const Site& site) {
  if (site.op != "Add" || !IsFloat(site.outputs[0].dtype())) return {};
  for (int i = 0; i < 2; ++i) {
    const std::optional<Site> turned = ProducerOf(site.inputs[i], "Mul");
    for (int j = 0; turned && j < 2; ++j) {
      const Value x = HalfRotated(turned->inputs[j]);
      if (!x || x.shape() != site.outputs[0].shape()) continue;
      if (const Value cosine = CofactorOf(x, site.inputs[1 - i])) {
        const Value table = TableFor(x, cosine);
        return {Rotary(x, table, TableFor(x, turned->inputs[1 - j]))};
      }
    }
  }
  return {};
}

}  // namespace partita::frontend
