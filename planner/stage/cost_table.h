#pragma once

#include <cstddef>
#include <vector>

namespace partita {

// What some choices cost one rank.
struct Cost {
  double seconds = 0;       // For each micro-batch.
  double redo_seconds = 0;  // The part of that which recomputation pays again.
  double once_seconds = 0;  // For each step.
  double bytes = 0;         // Held all the time.
  double saved_bytes = 0;   // Held for each micro-batch in flight.
};

// A Cost for each entry of a table, field by field. A field that is 0 throughout is empty.
struct CostTable {
  size_t entries = 0;
  std::vector<double> seconds, redo_seconds, once_seconds, bytes, saved_bytes;

  static CostTable Of(const std::vector<Cost>& costs);
  Cost At(size_t entry) const;
  // Adds each entry's fields, each times its weight, to that entry of `sums`.
  void Weigh(const Cost& weights, double* sums) const;
};

}  // namespace partita
