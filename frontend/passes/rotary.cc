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

// The tensor whose even and odd elements along the last axis these are.
Value Interleaved(Value even, Value odd) {
  const auto whole_of = [](Value value, int start) {
    const std::optional<Part> part = PartOf(value);
    const bool matches = part && part->axis == value.rank() - 1 && part->step == 2 &&
                         2 * part->count == part->whole.dim(-1) && part->start == start;
    return matches ? part->whole : Value();
  };
  const Value x = whole_of(even, 0);
  return x && x.id() == whole_of(odd, 1).id() ? x : Value();
}

// The x of stack((-x[..., 1::2], x[..., 0::2]), -1).flatten(-2).
Value PairRotated(Value value) {
  const std::optional<Site> flat = ProducerOf(value, "Reshape");
  const std::optional<Site> stack = flat ? ProducerOf(flat->inputs[0], "Concat") : std::nullopt;
  if (!stack || stack->inputs.size() != 2 || flat->inputs[0].dim(-1) != 2 ||
      stack->attributes.Int("axis") != flat->inputs[0].rank() - 1) {
    return {};
  }
  const std::optional<Site> first = ProducerOf(stack->inputs[0], "Reshape");
  const std::optional<Site> second = ProducerOf(stack->inputs[1], "Reshape");
  const std::optional<Site> negation = first ? ProducerOf(first->inputs[0], "Neg") : std::nullopt;
  const Value x =
      negation && second ? Interleaved(second->inputs[0], negation->inputs[0]) : Value();
  return x && x.shape() == value.shape() ? x : Value();
}

// Reads the last axis as a matrix of that many rows, and transposes it.
Value Shuffled(Value x, int64_t rows) {
  Shape shape = x.shape();
  shape.back() = rows;
  shape.push_back(x.dim(-1) / rows);
  std::vector<int64_t> order = Ascending(shape.size());
  std::swap(order.end()[-1], order.end()[-2]);
  return Reshape(Transpose(Reshape(x, shape), order), x.shape());
}

Value PairsAsHalves(Value x) { return Shuffled(x, x.dim(-1) / 2); }
Value HalvesAsPairs(Value x) { return Shuffled(x, 2); }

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

// x * cosine + rotated(x) * sine, with tables that suit Rotary.
struct Turn {
  Value x;
  Value cosine;
  Value sine;
};

std::optional<Turn> TurnOf(const Site& site, Value (*unrotated)(Value)) {
  if (site.op != "Add" || !IsFloat(site.outputs[0].dtype())) return std::nullopt;
  for (int i = 0; i < 2; ++i) {
    const std::optional<Site> turned = ProducerOf(site.inputs[i], "Mul");
    for (int j = 0; turned && j < 2; ++j) {
      const Value x = unrotated(turned->inputs[j]);
      if (!x || x.shape() != site.outputs[0].shape()) continue;
      if (const Value cosine = CofactorOf(x, site.inputs[1 - i]))
        return Turn{x, TableFor(x, cosine), TableFor(x, turned->inputs[1 - j])};
    }
  }
  return std::nullopt;
}

// Whether `sum` is a * sine + b * cosine.
bool MixesBack(Value sum, Value a, Value b, Value cosine, Value sine) {
  const std::optional<Site> site = ProducerOf(sum, "Add");
  for (int i = 0; site && i < 2; ++i) {
    if (CofactorOf(a, site->inputs[i]).id() == sine.id() &&
        CofactorOf(b, site->inputs[1 - i]).id() == cosine.id()) {
      return true;
    }
  }
  return false;
}

}  // namespace

Replacement RecognizeRotary(Rewriter& rewriter, const Site& site) {
  const std::optional<Turn> turn = TurnOf(site, HalfRotated);
  if (!turn) return {};
  return {Rotary(turn->x, turn->cosine, turn->sine)};
}

Replacement RecognizeTurnedPairs(Rewriter& rewriter, const Site& site) {
  const std::optional<Turn> turn = TurnOf(site, PairRotated);
  if (!turn) return {};
  const Value x = PairsAsHalves(turn->x);
  const Value cosine = PairsAsHalves(turn->cosine);
  return {HalvesAsPairs(Rotary(x, cosine, PairsAsHalves(turn->sine)))};
}

// cat(a * cosine - b * sine, a * sine + b * cosine), where a and b make up one tensor.
Replacement RecognizeTurnedHalves(Rewriter& rewriter, const Site& site) {
  const Value result = site.outputs[0];
  if (site.op != "Concat" || site.inputs.size() != 2 || !IsFloat(result.dtype()) ||
      site.attributes.Int("axis") != result.rank() - 1) {
    return {};
  }
  const std::optional<Site> difference = ProducerOf(site.inputs[0], "Sub");
  if (!difference) return {};
  const std::optional<Site> left = ProducerOf(difference->inputs[0], "Mul");
  const std::optional<Site> right = ProducerOf(difference->inputs[1], "Mul");
  for (int i = 0; left && right && i < 2; ++i) {
    for (int j = 0; j < 2; ++j) {
      const Value a = left->inputs[i];
      const Value b = right->inputs[j];
      const Value cosine = left->inputs[1 - i];
      const Value sine = right->inputs[1 - j];
      const Value halved = HalfOf(a, 0);
      const bool are_halves = halved && halved.id() == HalfOf(b, 1).id();
      const Value whole = are_halves ? halved : Interleaved(a, b);
      if (!whole || whole.shape() != result.shape() ||
          !MixesBack(site.inputs[1], a, b, cosine, sine))
        continue;
      const auto twice = [&](Value table) {
        table = TableFor(a, table);
        return Concat({table, table}, -1);
      };
      const Value x = are_halves ? whole : PairsAsHalves(whole);
      const Value cosines = twice(cosine);
      return {Rotary(x, cosines, twice(sine))};
    }
  }
  return {};
}

}  // namespace partita::frontend
