#include "tests/frontend/passes/checks.h"

#include <algorithm>

#include "frontend/passes/optimize.h"
#include "tests/support/arrays.h"
#include "tests/support/evaluate.h"

namespace partita {

OpCounts CountOps(const Graph& graph) {
  OpCounts counts;
  for (const Node& node : graph.nodes) ++counts[node.op];
  return counts;
}

const Node& OnlyNode(const Graph& graph, const std::string& op) {
  if (CountOps(graph)[op] != 1) {
    throw std::runtime_error(fmt::format("not exactly one {} in\n{}", op, ToString(graph)));
  }
  return *std::ranges::find(graph.nodes, op, &Node::op);
}

Graph OptimizedAndChecked(const Graph& graph, bool fuse_attention) {
  Graph optimized = frontend::Optimize(graph, fuse_attention);
  std::map<std::string, Array> leaves;
  for (const Tensor& tensor : graph.tensors) {
    if (tensor.kind == TensorKind::kConstant || tensor.kind == TensorKind::kComputed) continue;
    leaves[tensor.name] = RandomArray(tensor.type(), leaves.size(), IsFloat(tensor.dtype) ? -1 : 0);
  }
  const std::vector<Array> expected = EvaluateGraph(graph, leaves);
  const std::vector<Array> actual = EvaluateGraph(optimized, leaves);
  for (size_t i = 0; i < expected.size(); ++i) {
    EXPECT_TRUE(ArraysNear(actual.at(i), expected[i], 1e-5)) << "output " << i << " of\n"
                                                             << ToString(graph) << "became\n"
                                                             << ToString(optimized);
  }
  return optimized;
}

}  // namespace partita
