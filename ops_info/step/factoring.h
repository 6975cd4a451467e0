#pragma once

#include <string>
#include <vector>

#include "graph/graph.h"
#include "graph/layout.h"
#include "graph/reduction.h"

namespace partita {

// The factors along which one node can be split, as fine as the whole graph shows them to be.
struct NodeFactors {
  // For each of the node's factors, the operand's factor that it is, or kNone.
  using TensorMap = std::vector<int>;

  std::vector<std::string> names;
  std::vector<int64_t> extents;
  std::vector<TensorMap> inputs;
  std::vector<TensorMap> outputs;
  Reduction reduction = Reduction::kSum;
  // For each output: OpInfo::IsPrivate. One that is counts as replicated where others are partial.
  std::vector<bool> is_private;

  int size() const { return extents.size(); }
  // A strategy is a layout over the node's factors. It implies the layout of each operand.
  Layout InputLayout(Layout strategy, int input) const;
  Layout OutputLayout(Layout strategy, int output) const;
};

struct Factoring {
  std::vector<FactoredType> tensors;
  std::vector<NodeFactors> nodes;
};

// Unifies factors along the edges: a product cannot know that its columns are (3, heads, width)
// until a later Split or Reshape shows it. Where two views of a dimension have no common
// refinement, the first stands and the other's node leaves that part whole. The factors of the
// tensors in `fixed` are taken as given.
Factoring FindFactors(const Graph& graph,
                      const std::vector<std::pair<TensorId, FactoredType>>& fixed = {});

// Whether a node only renames its input: the same bytes with the same factors, in any layout.
bool IsTransparent(const Graph& graph, const Factoring& factoring, NodeId node);

}  // namespace partita
