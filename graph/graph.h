#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "graph/array.h"
#include "graph/attributes.h"
#include "graph/shape.h"

namespace partita {

using TensorId = int32_t;  // An index into Graph::tensors.
using NodeId = int32_t;    // An index into Graph::nodes.
inline constexpr int32_t kNone = -1;

enum class TensorKind : uint8_t {
  kInput,      // Data, rows first.
  kParameter,  // A stored float tensor, trained or not. Its values are never part of the graph.
  kConstant,
  kRandomKey,  // int64[3]: the seed, the step, and the micro-batch's first row in the batch.
  kComputed,
};

struct Tensor {
  std::string name;
  DType dtype = DType::kFloat32;
  Shape shape;
  TensorKind kind = TensorKind::kComputed;
  NodeId producer = kNone;
  bool trainable = false;  // Of a parameter.
  Array value;             // Of a constant.

  TensorType type() const { return {dtype, shape}; }
};

struct Node {
  std::string name;  // Unique in its graph: stored plans refer to it.
  std::string op;
  Attributes attributes;
  std::vector<TensorId> inputs;
  std::vector<TensorId> outputs;
};

// After each training step, a parameter that does not train takes a computed value, as
// BatchNorm's running statistics do.
struct StateUpdate {
  TensorId parameter = kNone;
  TensorId value = kNone;
};

// A computation with static shapes, written for one device. Nodes are in topological order.
struct Graph {
  std::vector<Tensor> tensors;
  std::vector<Node> nodes;
  std::vector<TensorId> outputs;
  std::vector<StateUpdate> updates;

  // In the order in which they were added.
  std::vector<TensorId> TensorsOfKind(TensorKind kind) const;
};

// For each tensor, the nodes that read it, once for each time that they do.
std::vector<std::vector<NodeId>> Readers(const Graph& graph);

// Drops the nodes and tensors that no output or update needs; inputs and parameters stay. Puts
// the nodes in topological order, as near to their present order as it can, so a pass may append
// nodes and point earlier ones at them. Throws InputError on a cycle. Ids change.
Graph Pruned(const Graph& graph);

// One line for each input, parameter and node.
std::string ToString(const Graph& graph);

}  // namespace partita
