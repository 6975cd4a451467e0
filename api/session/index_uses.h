#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "graph/graph.h"

namespace partita {

// What a graph does with a tensor of integers.
struct IndexUse {
  // All its values must be below this. Where parts of it go to different tables, only the largest
  // of their limits holds for all.
  std::optional<int64_t> limit;
  std::vector<int64_t> ignored;  // Values that are set aside before the limit applies.
  bool is_looked_up = false;     // In a table, whatever its value.
  bool is_target = false;        // Of a loss.
  bool is_shifted = false;       // It loses the first position of each row on its way there.
  bool is_in_place = false;      // It gets there with each element where it was.
};

IndexUse UseOfIndices(const Graph& graph, const std::vector<std::vector<NodeId>>& readers,
                      TensorId t);

}  // namespace partita
