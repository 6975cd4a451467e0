#pragma once

#include <cstdint>
#include <vector>

#include "frontend/same_values.h"

namespace partita {

// A run along the first axis of a tensor.
struct Rows {
  LazyTensor tensor;
  int64_t first = 0;
  int64_t count = 0;
};

// One run after another, as one tensor. They must agree in their other dimensions.
LazyTensor StackedRows(std::vector<Rows> runs);

}  // namespace partita
