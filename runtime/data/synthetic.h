#pragma once

#include <cstdint>
#include <span>

#include "runtime/data/dataset.h"

namespace partita {

// Fills `target` with random rows of a field, as Dataset::Synthetic describes them. `stream` tells
// this field's numbers from the others'.
void DrawRows(const DataField& field, uint64_t seed, uint64_t stream, std::span<const int64_t> rows,
              const Array& target);

}  // namespace partita
