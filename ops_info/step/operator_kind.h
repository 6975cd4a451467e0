#pragma once

#include <string>
#include <vector>

#include "graph/graph.h"
#include "graph/layout.h"
#include "ops_info/call.h"
#include "ops_info/step/factoring.h"

namespace partita {

// All that decides how a node is differentiated, split and priced. Nodes that are alike in this,
// as in repeated blocks, share one OperatorKind.
struct KindKey {
  struct Input {
    FactoredType type;
    bool wants_gradient = false;
    bool is_parameter = false;
    std::string scalar;  // The bytes of a constant of one element, which gradients may fold.

    auto operator<=>(const Input&) const = default;
  };
  struct Output {
    FactoredType type;
    bool has_gradient = false;

    auto operator<=>(const Output&) const = default;
  };

  std::string op;
  std::string attributes;
  std::vector<Input> inputs;
  std::vector<Output> outputs;

  auto operator<=>(const KindKey&) const = default;
};

// The buffers of an exchange of tokens hold a multiple of a rank's even share. More than this one
// is not worth its memory.
inline constexpr double kMostCapacity = 2;

// An operator with its gradient, as a small graph of its own. Node 0 is the operator. The other
// nodes take its strategy, and their collectives follow from layouts like any other's.
struct OperatorKind {
  Graph graph;
  Factoring factoring;
  std::vector<TensorId> output_gradients;  // kNone where there is none.
  std::vector<TensorId> input_gradients;
  std::vector<Role> roles;  // Of the operator's factors.

  // The last factors of routed experts are paired ones, one for each of these factors of the
  // tokens. A paired factor splits that factor in the operands that have it, and the experts in the
  // weights, so tokens must travel. Where several factors split one of an operand's, their axes
  // come in the mesh's order.
  std::vector<int> paired_tokens;

  // For each node, and each factor of the operator: the node's factor that it is, or kNone.
  std::vector<std::vector<int>> inherited;
  // For each node: whether it serves only the gradients of parameters, and so may be put off.
  std::vector<bool> for_weights;
  // For each tensor: the one that it is a transparent view of, or itself.
  std::vector<TensorId> root;
  // For each tensor: whether the gradient reads it.
  std::vector<bool> read_backward;
  // Whether the gradient needs the batch whole where the operator does not.
  bool couples_rows = false;

  const Node& node() const { return graph.nodes[0]; }
  const NodeFactors& factors() const { return factoring.nodes[0]; }
  const FactoredType& InputType(int i) const { return factoring.tensors[node().inputs[i]]; }
  const FactoredType& OutputType(int i) const { return factoring.tensors[node().outputs[i]]; }
  bool SavesInput(int i) const { return read_backward[node().inputs[i]]; }
  bool SavesOutput(int i) const { return read_backward[node().outputs[i]]; }
  bool IsTransparent(NodeId n) const;
  Layout StrategyOf(NodeId n, Layout strategy) const;
  // kNone unless `factor` is a paired one.
  int TokenFactorOf(int factor) const;
  // The axes along which tokens travel, if any do.
  AxisSet ExchangeAxes(Layout strategy) const;
};

// Differentiates `node`. Throws InputError if it is asked for a gradient that it lacks.
OperatorKind MakeKind(const Node& node, const KindKey& key);

// The types of a node's operands as `site` holds them under the node's own strategy.
OpTypes LocalTypes(const OperatorKind& kind, NodeId n, Layout strategy, const Site& site);

}  // namespace partita
