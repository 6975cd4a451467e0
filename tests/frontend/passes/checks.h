#pragma once

#include <map>
#include <string>

#include "graph/graph.h"

namespace partita {

// How many nodes there are of each operator.
using OpCounts = std::map<std::string, int>;
OpCounts CountOps(const Graph& graph);

// The graph's one node of this operator.
const Node& OnlyNode(const Graph& graph, const std::string& op);

// The optimised graph, once it has been seen to give `graph`'s outputs on random values.
Graph OptimizedAndChecked(const Graph& graph, bool fuse_attention = true);

}  // namespace partita
