#pragma once

#include <vector>

#include "frontend/passes/rewriter.h"

namespace partita::frontend {

// The rules that always pay, whoever else reads a value, so they can run while a graph is built.
std::vector<Rule> SimplifyingRules();

// The first part of Optimize. It leaves large constants, such as masks, as formulas.
Graph Recognize(const Graph& graph, bool reads_all_masks = false);

// Folds constants, puts attention, norms, activations and rotary embeddings together from their
// parts, and removes needless data movement. Inputs and parameters stay as they are. The first
// release read neither windows nor all masks of long rows, and its plans name the operators that
// make them.
Graph Optimize(Graph graph, bool fuse_attention = true, bool reads_all_masks = true);

}  // namespace partita::frontend
