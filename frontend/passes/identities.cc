#include <algorithm>

#include "frontend/passes/rules.h"
#include "ops_info/ops/functions.h"

namespace partita::frontend {
namespace {

// Each of these gives a value that broadcasts to the node's output, or an empty one.

Value SimplifyBinary(const Site& site) {
  const std::string& op = site.op;
  const bool commutes = op == "Add" || op == "Mul" || op == "And" || op == "Or";
  for (int i = 0; i < (commutes ? 2 : 1); ++i) {
    const Value x = site.inputs[i];
    const Value other = site.inputs[1 - i];
    const std::optional<double> scalar = ScalarOf(other);
    if (scalar == 0 && (op == "Add" || op == "Sub" || op == "Or")) return x;
    if (scalar == 1 && (op == "Mul" || op == "Div" || op == "Pow" || op == "And")) return x;
    if ((scalar == 0 && op == "And") || (scalar == 1 && op == "Or")) return other;
    if (scalar && op == "Mul") {
      const std::optional<Scaled> inner = OuterScale(x);
      if (inner && inner->factor * *scalar == 1) return inner->base;
    }
  }
  return {};
}

Value SimplifyWhere(const Site& site) {
  const Value condition = site.inputs[0];
  const Value if_true = site.inputs[1];
  const Value if_false = site.inputs[2];
  if (const std::optional<double> fixed = ScalarOf(condition)) {
    return *fixed != 0 ? if_true : if_false;
  }
  if (if_true.id() == if_false.id()) return if_true;
  if (const std::optional<Site> negation = ProducerOf(condition, "Not")) {
    return Where(negation->inputs[0], if_false, if_true);
  }
  if (if_true.dtype() != DType::kBool) return {};
  if (IsScalar(if_true, 1) && IsScalar(if_false, 0)) return condition;
  if (IsScalar(if_true, 0) && IsScalar(if_false, 1)) return Unary("Not", condition);
  return {};
}

// Arithmetic on a tensor of just two values is done on those values. Masks are built this way, as
// in (1 - mask) * -inf, and come out as one Where.
Value SimplifyTwoValued(Rewriter& rewriter, const Site& site) {
  const auto varies = [](Value input) { return !ScalarOf(input); };
  if (std::ranges::count_if(site.inputs, varies) != 1) return {};
  const auto index = std::ranges::find_if(site.inputs, varies) - site.inputs.begin();
  const Value x = site.inputs[index];
  std::optional<Site> choice = ProducerOf(x);
  if (choice && choice->op == "Cast" && choice->inputs[0].dtype() == DType::kBool) {
    choice->inputs = {choice->inputs[0], ScalarLike(x, 1), ScalarLike(x, 0)};
  } else if (!choice || choice->op != "Where" || varies(choice->inputs[1]) ||
             varies(choice->inputs[2])) {
    return {};
  }
  const auto applied_to = [&](Value scalar) {
    std::vector<Value> inputs = site.inputs;
    inputs[index] = scalar;
    return rewriter.Reapply(site, inputs)[0];
  };
  const Value if_true = applied_to(choice->inputs[1]);
  return Where(choice->inputs[0], if_true, applied_to(choice->inputs[2]));
}

Value Simplify(Rewriter& rewriter, const Site& site) {
  if (site.op == "Identity") return site.inputs[0];
  if (!IsElementwise(site.op)) return {};
  if (site.op == "Where") return SimplifyWhere(site);
  if (site.op == "Not") {
    if (const std::optional<Site> inner = ProducerOf(site.inputs[0], "Not")) {
      return inner->inputs[0];
    }
  }
  if (site.inputs.size() == 2) {
    if (const Value simpler = SimplifyBinary(site)) return simpler;
  }
  return SimplifyTwoValued(rewriter, site);
}

}  // namespace

Replacement DropIdentities(Rewriter& rewriter, const Site& site) {
  const Value simpler = Simplify(rewriter, site);
  if (!simpler) return {};
  const Value output = site.outputs[0];
  return {Expand(WithRank(simpler, output.rank()), output.shape())};
}

}  // namespace partita::frontend
