#pragma once

#include <vector>

#include "frontend/passes/rewriter.h"

namespace partita::frontend {

// The rules that always pay, whoever else reads a value, so they can run while a graph is built.
std::vector<Rule> SimplifyingRules();

// The first part of Optimize. It leaves large constants, such as masks, as formulas.
Graph Recognize(const Graph& graph);

// Folds constants, puts attention, norms, activations and rotary embeddings together from their
// parts, and removes needless data movement. Inputs and parameters stay as they are.
Graph Optimize(Graph graph, bool fuse_attention = true);

}  // namespace partita::frontend
