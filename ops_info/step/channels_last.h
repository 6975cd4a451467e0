#pragma once

#include "graph/graph.h"

namespace partita {

// Convolution, pooling and BatchNorm work with channels last, and the builder puts a Transpose on
// each side of them. This lets the operators in between work in that order too, so that the
// Transposes cancel. Inputs, parameters and outputs keep their shapes, and nodes their names.
Graph KeepChannelsLast(const Graph& graph);

}  // namespace partita
