#pragma once

#include <functional>
#include <vector>

#include "graph/graph.h"
#include "runtime/backend.h"

namespace partita {

// Gives the values of an input, a parameter or the random key.
using LeafValues = std::function<Array(const Tensor& leaf)>;

// Every tensor of `graph`, by id, from the kernels of a back end that works in host memory or,
// without one, from the reference.
std::vector<Array> RunGraph(const Graph& graph, const LeafValues& leaves,
                            Backend* backend = nullptr);

}  // namespace partita
