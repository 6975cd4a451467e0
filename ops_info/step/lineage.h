#pragma once

// Small questions about where a tensor comes from.

#include <algorithm>
#include <initializer_list>
#include <string_view>
#include <vector>

#include "graph/graph.h"

namespace partita {

using OpNames = std::initializer_list<std::string_view>;

inline bool IsOneOf(const Node& node, OpNames ops) { return std::ranges::count(ops, node.op) > 0; }

// The node that computes `t`, if it is of one of these operators; else null.
inline const Node* ProducerAmong(const Graph& graph, TensorId t, OpNames ops) {
  const NodeId producer = graph.tensors[t].producer;
  return producer != kNone && IsOneOf(graph.nodes[producer], ops) ? &graph.nodes[producer]
                                                                  : nullptr;
}

// What `t` is made from by a chain of these operators, along their first inputs.
inline TensorId Behind(const Graph& graph, TensorId t, OpNames ops) {
  while (const Node* node = ProducerAmong(graph, t, ops)) t = node->inputs[0];
  return t;
}

// What a tensor is computed from.
struct Lineage {
  bool has_data = false;
  bool has_parameter = false;
  bool is_random = false;

  // The batch alone decides it, so it is known before the step.
  bool IsKnownAhead() const { return !has_parameter && !is_random; }
};

inline std::vector<Lineage> LineageOf(const Graph& graph) {
  std::vector<Lineage> all;
  all.reserve(graph.tensors.size());
  for (const Tensor& tensor : graph.tensors) {
    all.push_back({tensor.kind == TensorKind::kInput, tensor.kind == TensorKind::kParameter,
                   tensor.kind == TensorKind::kRandomKey});
  }
  for (const Node& node : graph.nodes) {
    Lineage joined;
    for (const TensorId t : node.inputs) {
      joined.has_data |= all[t].has_data;
      joined.has_parameter |= all[t].has_parameter;
      joined.is_random |= all[t].is_random;
    }
    for (const TensorId t : node.outputs) all[t] = joined;
  }
  return all;
}

}  // namespace partita
