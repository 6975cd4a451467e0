#pragma once

#include <cstdint>
#include <vector>

#include "ops_info/step/step_graph.h"

namespace partita {

// Whether it runs a layer of several routed experts.
bool IsRouted(const OperatorKind& kind);
// The operators that do, in order.
std::vector<OperatorId> RoutedOperators(const StepGraph& step);

// What one axis of a mesh does for routed experts.
enum class ExpertSplit : uint8_t {
  kNothing,     // Its ranks repeat the work.
  kTokens,      // They hold the same experts, for tokens of their own.
  kTravel,      // They have their own experts and tokens, and the tokens travel.
  kExperts,     // They have their own experts, and all have all the tokens.
  kInnerWidth,  // Each has a part of every expert, and all the tokens.
};

// For an axis with this use: one of the kind's factors, or Layout::kReplicated.
ExpertSplit ExpertSplitOf(const OperatorKind& kind, int use);

// The pieces into which a strategy cuts each of the kind's factors. A paired factor's count for
// both of those that it joins, and not for itself.
std::vector<int> UnpairedCuts(const OperatorKind& kind, Layout strategy, const Mesh& mesh);

}  // namespace partita
