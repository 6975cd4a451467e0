#pragma once

#include <optional>
#include <string>
#include <vector>

#include "graph/layout.h"
#include "ops_info/step/operator_kind.h"

namespace partita {

// Every layout in which each axis takes one of its own `uses`: a factor, Layout::kReplicated or
// Layout::kPartial. Axes on one factor come in the mesh's order.
std::vector<Layout> CombineUses(const std::vector<std::vector<int>>& uses);

// A strategy as people write it: the pieces into which each dimension of each input is cut.
using Cuts = std::vector<std::vector<int64_t>>;

// Reads "(2,4),(4,1)". Throws InputError.
Cuts ParseCuts(const std::string& text);
std::string ToString(const Cuts& cuts);

Cuts CutsOfInputs(const OperatorKind& kind, Layout strategy, const Mesh& mesh);

// A strategy with the mesh that it implies, known as its device matrix.
struct MeshStrategy {
  Mesh device_matrix;
  Layout strategy;
};

// Whether the first input's cuts settle this one's. Its own may then be empty.
bool FollowsFirstInput(const OperatorKind& kind, int input);

// The device matrix has an axis for each factor that is cut, after one for the ranks that repeat
// the work, if any do; without `ranks`, none does. Throws InputError with the reason why the cuts
// are illegal.
MeshStrategy ResolveCuts(const OperatorKind& kind, const Cuts& cuts, std::optional<int> ranks);

// Every way to cut the operator's factors into a number of pieces that divides `ranks`.
std::vector<MeshStrategy> ListStrategies(const OperatorKind& kind, int ranks);

}  // namespace partita
