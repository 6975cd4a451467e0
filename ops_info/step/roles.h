#pragma once

#include <string>
#include <vector>

#include "graph/graph.h"
#include "ops_info/step/factoring.h"

namespace partita {

// What following each factor through the whole graph shows.
struct GraphRoles {
  // Empty if each row of the batch is computed apart from the others, up to the totals, so that
  // micro-batches change nothing. Otherwise, a node or tensor that ties rows together.
  std::string row_coupling;
  // For each tensor: whether two of its factors are the same one, as in attention's scores.
  std::vector<bool> quadratic;
};

// Sets the role of every tensor's factors. `totals` are the sums over the batch that the step
// reports.
GraphRoles AssignRoles(const Graph& graph, const std::vector<TensorId>& totals,
                       Factoring& factoring);

}  // namespace partita
