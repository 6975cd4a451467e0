#include <algorithm>

#include "frontend/passes/rules.h"
#include "ops_info/ops/equation.h"
#include "ops_info/ops/functions.h"

namespace partita::frontend {
namespace {

using Permutation = std::vector<int64_t>;

constexpr int kMaxHoistDepth = 6;

bool Undoes(const Permutation& outer, const Permutation& inner) {
  for (int64_t d = 0; d < std::ssize(outer); ++d) {
    if (inner[outer[d]] != d) return false;
  }
  return true;
}

// Tables and biases: transposing one costs little, and often nothing.
bool IsMinorOperand(const Site& site, Value input) {
  return IsConstant(input) || (site.op != "Concat" && SizeOf(input) < SizeOf(site.outputs[0]));
}

// Whether transposing `value` would leave only its minor operands to be transposed.
bool Absorbs(const Rewriter& rewriter, Value value, const Permutation& permutation, int depth) {
  const std::optional<Site> site = ProducerOf(value);
  if (!site || value.rank() != std::ssize(permutation)) return false;
  if (site->op == "Transpose") return Undoes(permutation, site->attributes.Ints("perm"));
  if (depth == 0 || rewriter.IsShared(value)) return false;
  const bool works_on_rows = site->op == "Rotary" || site->op == "LayerNorm";
  if (works_on_rows ? permutation.back() != value.rank() - 1
                    : !IsElementwise(site->op) && site->op != "Concat") {
    return false;
  }
  bool cancels = false;
  for (const Value& input : site->inputs) {
    if (IsMinorOperand(*site, input)) continue;
    if (!Absorbs(rewriter, input, permutation, depth - 1)) return false;
    cancels = true;
  }
  return cancels;
}

Replacement Hoist(Rewriter& rewriter, const Site& transpose) {
  const Permutation& permutation = transpose.attributes.Ints("perm");
  if (!Absorbs(rewriter, transpose.inputs[0], permutation, kMaxHoistDepth)) return {};
  Site site = *ProducerOf(transpose.inputs[0]);
  if (site.op == "Transpose") return {site.inputs[0]};
  const size_t moved = site.op == "LayerNorm" ? 1 : site.inputs.size();
  for (size_t i = 0; i < moved; ++i) {
    Value& input = site.inputs[i];
    if (SizeOf(input) > 1) input = Transpose(WithRank(input, permutation.size()), permutation);
  }
  if (site.op == "Concat") {
    const auto axis = std::ranges::find(permutation, site.attributes.Int("axis"));
    site.attributes.Set("axis", axis - permutation.begin());
  }
  return rewriter.Reapply(site, site.inputs);
}

// Cutting first lets each part's own Transposes merge with the one that all parts shared.
Replacement SinkBelowCut(Rewriter& rewriter, const Site& cut) {
  const std::optional<Site> transpose = ProducerOf(cut.inputs[0], "Transpose");
  if (!transpose) return {};
  const Permutation& permutation = transpose->attributes.Ints("perm");
  Attributes attributes = cut.attributes;
  attributes.Set("axis", permutation[attributes.Int("axis")]);
  Replacement parts = rewriter.Reapply(cut, transpose->inputs, attributes);
  for (Value& part : parts) part = Transpose(part, permutation);
  return parts;
}

}  // namespace

Replacement FoldTransposesIntoMatMul(Rewriter& rewriter, const Site& site) {
  if (site.op != "MatMul") return {};
  for (int i = 0; i < 2; ++i) {
    const std::optional<Site> transpose = ProducerOf(site.inputs[i], "Transpose");
    if (!transpose) continue;
    Equation equation = ParseEquation(site.attributes.String("equation"));
    const std::string letters = equation.inputs[i];
    const Permutation& permutation = transpose->attributes.Ints("perm");
    for (size_t d = 0; d < letters.size(); ++d) equation.inputs[i][permutation[d]] = letters[d];
    std::vector<Value> inputs = site.inputs;
    inputs[i] = transpose->inputs[0];
    const std::string text = equation.inputs[0] + "," + equation.inputs[1] + "->" + equation.output;
    return rewriter.Reapply(site, inputs, {{"equation", text}});
  }
  return {};
}

Replacement MoveTransposes(Rewriter& rewriter, const Site& site) {
  if (site.op == "Transpose") return Hoist(rewriter, site);
  if (site.op == "Slice" || site.op == "Split") return SinkBelowCut(rewriter, site);
  return {};
}

}  // namespace partita::frontend
