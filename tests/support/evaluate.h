#pragma once

#include <map>
#include <string>
#include <vector>

#include "graph/graph.h"

namespace partita {

// Runs the reference of each node in turn, and returns every tensor's value, by id. `leaves` holds
// the inputs, the parameters and "random_key", by name; each is cast to its tensor's type.
std::vector<Array> EvaluateTensors(const Graph& graph, const std::map<std::string, Array>& leaves);

// The same, returning only the graph's outputs.
std::vector<Array> EvaluateGraph(const Graph& graph, const std::map<std::string, Array>& leaves);

}  // namespace partita
