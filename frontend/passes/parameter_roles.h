#pragma once

// What the graph tells about its parameters.

#include <map>
#include <string>
#include <vector>

#include "frontend/model.h"

namespace partita::frontend {

// For each tensor, whether a gradient can flow to it from any of `roots`.
std::vector<bool> ReachedByGradient(const Graph& graph, const std::vector<TensorId>& roots);

// A start for each parameter that suits its use: 1 for scales and variances, 0 for biases, and for
// the weights of a product a deviation that keeps the size of its inputs.
std::map<std::string, Initialization> InitializationsByUse(const Graph& graph);

}  // namespace partita::frontend
