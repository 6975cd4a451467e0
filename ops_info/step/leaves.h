#pragma once

#include "graph/graph.h"

namespace partita {

// A start for building a graph anew. Every id stays valid, and every name of a computed tensor
// becomes free.
inline Graph LeavesOf(const Graph& graph) {
  Graph leaves{graph.tensors};
  for (Tensor& tensor : leaves.tensors) {
    if (tensor.kind == TensorKind::kComputed) tensor = {};
  }
  return leaves;
}

}  // namespace partita
