#pragma once

#include "graph/graph.h"

namespace partita {

// A float32 graph in another float type. Float64 applies to everything. A 16-bit type is mixed
// with float32 as each operator's Autocast asks; a parameter's type is then that of the copy that
// operators read, not that of its master weights.
Graph WithPrecision(const Graph& graph, DType precision);

}  // namespace partita
