#pragma once

#include <set>
#include <string>

#include "graph/graph.h"

namespace partita::converted {

// Finds the router of each layer of routed experts, keeps it in float32, and shows it to the step
// as RoutedBy does. Returns the names of the routers' weights.
std::set<std::string> MarkRouters(Graph& graph);

}  // namespace partita::converted
