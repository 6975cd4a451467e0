#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "graph/shard.h"

namespace partita {

// A tensor as runs of whole rows, each of a few megabytes or one row, so that writing it never
// holds it all. An empty tensor has none.
inline std::vector<Shard> SlabsOf(const Shape& shape) {
  constexpr int64_t kSlabElements = int64_t{1} << 20;
  if (NumElements(shape) == 0) return {};
  if (shape.empty()) return {Shard()};
  const int64_t rows = shape[0];
  const int64_t step = std::max<int64_t>(1, kSlabElements / (NumElements(shape) / rows));
  std::vector<Shard> slabs;
  for (int64_t row = 0; row < rows; row += step)
    slabs.emplace_back(Shard::Whole(shape)).dims[0] = {{rows, row, std::min(step, rows - row)}};
  return slabs;
}

}  // namespace partita
