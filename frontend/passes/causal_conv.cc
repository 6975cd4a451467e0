// Recurrent layers convolve their queries, keys and values as one tensor, and then split it. No
// plan can cut such a tensor by heads. So it is split first, and each part has its own convolution.

#include <algorithm>

#include "frontend/passes/rules.h"
#include "ops_info/ops/functions.h"

namespace partita::frontend {
namespace {

constexpr int kChannelAxis = 2;
constexpr int kMostOperatorsBetween = 4;

// Through elementwise operators, such as a bias and an activation, whose results nothing else
// reads.
bool ComesFromConv(const Rewriter& rewriter, Value value, int operators) {
  const std::optional<Site> site = ProducerOf(value);
  if (!site || rewriter.IsShared(value)) return false;
  if (site->op == "CausalConv") return true;
  return operators > 0 && IsElementwise(site->op) &&
         std::ranges::any_of(site->inputs, [&](Value input) {
           return input.shape() == value.shape() && ComesFromConv(rewriter, input, operators - 1);
         });
}

// Along the last axis, unless `value` is broadcast along it.
std::vector<Value> ChannelParts(Value value, const std::vector<int64_t>& sizes) {
  if (value.rank() == 0 || value.dim(-1) == 1) return std::vector<Value>(sizes.size(), value);
  const std::optional<Site> concat = ProducerOf(value, "Concat");
  const auto width = [](Value part) { return part.dim(-1); };
  if (concat && concat->attributes.Int("axis") == value.rank() - 1 &&
      std::ranges::equal(concat->inputs, sizes, {}, width)) {
    return concat->inputs;
  }
  return Split(value, -1, sizes);
}

}  // namespace

Replacement SplitBeforeCausalConv(Rewriter& rewriter, const Site& split) {
  if (split.op != "Split" || split.attributes.Int("axis") != kChannelAxis ||
      split.inputs[0].dim(kChannelAxis) < 2 ||
      !ComesFromConv(rewriter, split.inputs[0], kMostOperatorsBetween)) {
    return {};
  }
  const std::vector<int64_t>& sizes = split.attributes.Ints("sizes");
  const Site site = *ProducerOf(split.inputs[0]);
  const bool is_conv = site.op == "CausalConv";
  std::vector<std::vector<Value>> inputs(sizes.size(), site.inputs);
  for (size_t i = 0; i < (is_conv ? 2 : site.inputs.size()); ++i) {
    const std::vector<Value> parts =
        is_conv && i == 1 ? Split(site.inputs[i], 0, sizes) : ChannelParts(site.inputs[i], sizes);
    for (size_t p = 0; p < sizes.size(); ++p) inputs[p][i] = parts[p];
  }
  Replacement results;
  for (const std::vector<Value>& part : inputs) results.push_back(rewriter.Reapply(site, part)[0]);
  return results;
}

}  // namespace partita::frontend
