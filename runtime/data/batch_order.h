#pragma once

#include <cstdint>
#include <vector>

namespace partita {

// Which rows each step trains on: a function of the seed and the step alone, so it needs no state
// to resume and is the same on any number of ranks. Its memory does not grow with the data.
class BatchOrder {
 public:
  // Throws InputError if the rows do not fill one batch.
  BatchOrder(int64_t rows, int64_t batch, uint64_t seed, bool shuffle);

  int64_t steps_per_epoch() const { return rows_ / batch_; }
  // How many rows each epoch leaves out. With shuffling, they differ from epoch to epoch.
  int64_t leftover_rows() const { return rows_ % batch_; }

  // `step` counts from 0.
  std::vector<int64_t> RowsOfStep(int64_t step) const;

 private:
  int64_t Shuffled(int64_t position, int64_t epoch) const;

  int64_t rows_;
  int64_t batch_;
  uint64_t seed_;
  bool shuffle_;
};

}  // namespace partita
