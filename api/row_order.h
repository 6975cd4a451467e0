#pragma once

#include <cstdint>
#include <vector>

#include "runtime/data/batch_order.h"

namespace partita {

// How far a run has read, once `step` steps are done.
struct DataPlace {
  int64_t step = 0;
  int64_t epoch = 0;  // Those that are done.
  int64_t rows = 0;   // Of the next.
};

// The place at a step that is no earlier, for a run that goes on with batches of this size. Rows
// that do not fill a batch end their epoch.
DataPlace PlaceAtStep(int64_t step, const DataPlace& from, int64_t rows, int64_t batch);

// The batches of a run from some place on. An epoch's order does not depend on the batch's size,
// so a run that resumes with another size neither repeats nor misses rows.
class RowOrder {
 public:
  // Throws InputError if the rows do not fill one batch.
  RowOrder(int64_t rows, int64_t batch, uint64_t seed, bool shuffle, const DataPlace& from);

  // How many rows each whole epoch leaves out.
  int64_t leftover_rows() const { return leftover_rows_; }
  // The count of steps, from the run's very start, that ends so many epochs.
  int64_t StepsFor(int64_t epochs) const;
  // `step` counts from 0.
  std::vector<int64_t> RowsOfStep(int64_t step) const;

 private:
  int64_t rows_;
  int64_t batch_;
  int64_t leftover_rows_;
  BatchOrder row_by_row_;
  DataPlace from_;
};

}  // namespace partita
