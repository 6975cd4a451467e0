#pragma once

#include "graph/graph.h"

namespace partita {

// An attribute of the operators of a thin branch beside a layer, such as a LoRA adapter. They are
// no layers of their own: they start no block, and a grid need not split them.
inline constexpr const char* kLowRank = "low_rank";

inline bool IsLowRank(const Node& node) { return node.attributes.Flag(kLowRank); }

}  // namespace partita
