#pragma once

#include <vector>

#include "ops_info/step/step_graph.h"

namespace partita {

// Sets each operator's block, by structure alone. Blocks part where the fewest activations pass,
// and each holds a weight matrix, so a transformer's are its attention and feed-forward halves.
void AssignBlocks(StepGraph& step);

// The first operator of each block, and then the count of operators.
std::vector<OperatorId> BlockBounds(const StepGraph& step);

// The same for the layers: the longest run of blocks that repeats. Empty if none does.
std::vector<OperatorId> LayerBounds(const StepGraph& step);

// For each kind, the first one that is the same but for the stream of random numbers that it draws.
// Every dropout has a stream of its own, which would otherwise make each layer unlike the next.
std::vector<int> FirstAlikeKinds(const StepGraph& step);

}  // namespace partita
