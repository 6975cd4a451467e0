#include "frontend/passes/optimize.h"

#include <algorithm>
#include <cctype>
#include <string>
#include <string_view>
#include <unordered_map>
#include <utility>

#include "frontend/passes/rules.h"

namespace partita::frontend {
namespace {

Graph Rewrite(Graph graph, const std::vector<Rule>& more_rules) {
  std::vector<Rule> rules = SimplifyingRules();
  rules.insert(rules.end(), more_rules.begin(), more_rules.end());
  GraphBuilder builder(std::move(graph));
  return Rewriter(builder, rules).Finish();
}

bool EndsInOperator(std::string_view name, std::string_view op) {
  name.remove_prefix(name.rfind('/') + 1);
  return std::ranges::equal(name.substr(0, op.size()), op, [](unsigned char a, unsigned char b) {
    return std::tolower(a) == std::tolower(b);
  });
}

// A node is named after its origin and its operator, and numbered only among others with the same
// two, so a change elsewhere in the graph leaves its name alone.
void NameNodes(Graph& graph) {
  std::unordered_map<std::string, int> uses;
  const auto unique = [&](const std::string& wanted) {
    std::string name = wanted;
    while (!uses.emplace(name, 1).second) name = fmt::format("{}_{}", wanted, uses[wanted]++);
    return name;
  };
  for (const Tensor& tensor : graph.tensors) {
    if (tensor.producer == kNone) uses.emplace(tensor.name, 1);
  }
  for (Node& node : graph.nodes) {
    node.name = unique(EndsInOperator(node.name, node.op) ? node.name : node.name + "/" + node.op);
    for (size_t i = 0; i < node.outputs.size(); ++i) {
      graph.tensors[node.outputs[i]].name =
          node.outputs.size() == 1 ? node.name : unique(fmt::format("{}:{}", node.name, i));
    }
  }
}

}  // namespace

std::vector<Rule> SimplifyingRules() {
  return {SinkExpands,    SimplifySelections,    FoldSmallConstants,
          DropIdentities, ShortenRearrangements, FoldTransposesIntoMatMul};
}

Graph Recognize(const Graph& graph, bool reads_all_masks) {
  std::vector<Rule> rules = {RecognizeActivations, RecognizeNorms, RecognizeRotary,
                             RecognizeAttention,
                             reads_all_masks ? SimplifyAttention : SimplifyAttentionButWindows};
  if (reads_all_masks) rules.push_back(FoldLongVectors);
  return Rewrite(Pruned(graph), rules);
}

Graph Optimize(Graph graph, bool fuse_attention, bool reads_all_masks) {
  graph = Recognize(graph, reads_all_masks);
  if (!fuse_attention) graph = Rewrite(std::move(graph), {UnfuseAttention});
  // Only now are the constants that remain known to be needed.
  graph = Rewrite(std::move(graph), {FoldLargeConstants, MoveTransposes});
  graph = MergeSlices(std::move(graph));
  if (std::ranges::count(graph.nodes, "CausalConv", &Node::op) > 0)
    graph = Rewrite(std::move(graph), {SplitBeforeCausalConv});
  NameNodes(graph);
  return graph;
}

}  // namespace partita::frontend
