#include <fmt/ranges.h>

#include <algorithm>

#include "frontend/onnx/lowerings/lowering.h"

namespace partita::frontend {
namespace {

constexpr std::string_view kLetters = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ";
constexpr std::string_view kEllipsis = "...";

Values LowerGemm(NodeContext& node) {
  const std::string equation = fmt::format("{},{}->mn", node.Int("transA", 0) != 0 ? "km" : "mk",
                                           node.Int("transB", 0) != 0 ? "nk" : "kn");
  const Value product = Einsum(equation, {node.In(0), node.In(1)}) * node.Float("alpha", 1);
  if (!node.Has(2) || node.Float("beta", 1) == 0) return {product};
  return {product + node.In(2) * node.Float("beta", 1)};
}

struct Terms {
  std::vector<std::string> operands;
  std::string result;
};

// ONNX's equation, with a letter for every dimension and an explicit result.
Terms ParseTerms(std::string equation, const Values& operands) {
  std::erase(equation, ' ');
  const size_t arrow = equation.find("->");
  Terms terms{{""}};
  for (const char c : equation.substr(0, arrow)) {
    if (c == ',') {
      terms.operands.emplace_back();
    } else {
      terms.operands.back().push_back(c);
    }
  }
  const InputError misfit("equation '{}' does not fit its operands", equation);
  if (terms.operands.size() != operands.size()) throw misfit;
  std::string spare(kLetters);
  std::erase_if(spare, [&](char letter) { return std::ranges::count(equation, letter) > 0; });
  // Ellipses line up from the right, so each takes the last few of the spare letters.
  size_t widest = 0;
  for (size_t i = 0; i < operands.size(); ++i) {
    std::string& term = terms.operands[i];
    if (const size_t at = term.find(kEllipsis); at != std::string::npos) {
      const size_t width = operands[i].rank() + kEllipsis.size() - term.size();
      if (width > spare.size()) throw misfit;
      term.replace(at, kEllipsis.size(), spare.substr(spare.size() - width));
      widest = std::max(widest, width);
    }
    if (std::ssize(term) != operands[i].rank()) throw misfit;
  }
  if (arrow == std::string::npos) {
    for (const char c : equation) {
      if (kLetters.find(c) != kLetters.npos && std::ranges::count(equation, c) == 1) {
        terms.result.push_back(c);
      }
    }
    std::ranges::sort(terms.result);
    terms.result.insert(0, kEllipsis);
  } else {
    terms.result = equation.substr(arrow + 2);
  }
  if (const size_t at = terms.result.find(kEllipsis); at != std::string::npos) {
    terms.result.replace(at, kEllipsis.size(), spare.substr(spare.size() - widest));
  }
  return terms;
}

Values LowerEinsum(NodeContext& node) {
  const Terms terms = ParseTerms(node.node().attributes.String("equation"), node.Inputs());
  return {
      Einsum(fmt::format("{}->{}", fmt::join(terms.operands, ","), terms.result), node.Inputs())};
}

}  // namespace

void AddProductLowerings(LoweringTable& table) {
  table["Einsum"] = {LowerEinsum};
  table["Gemm"] = {LowerGemm};
  table["MatMul"] = {[](NodeContext& node) { return Values{MatMul(node.In(0), node.In(1))}; }, 1};
}

}  // namespace partita::frontend
