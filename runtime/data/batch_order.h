#pragma once

#include <cstdint>
#include <vector>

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

// Which rows each step trains on: a function of the seed and the place alone, so it is the same on
// any number of ranks, and its memory does not grow with the data. An epoch's order does not depend
// on the batch's size, so a run that resumes with another size neither repeats nor misses rows.
class BatchOrder {
 public:
  // Throws InputError if the rows do not fill one batch.
  BatchOrder(int64_t rows, int64_t batch, uint64_t seed, bool shuffle, const DataPlace& from = {});

  // The count of steps, from the run's very start, that ends so many epochs.
  int64_t StepsFor(int64_t epochs) const;
  // How many rows each whole epoch leaves out. With shuffling, they differ from epoch to epoch.
  int64_t leftover_rows() const { return rows_ % batch_; }

  // `step` counts from 0, and is not before the starting place.
  std::vector<int64_t> RowsOfStep(int64_t step) const;

 private:
  int64_t Shuffled(int64_t position, int64_t epoch) const;

  int64_t rows_;
  int64_t batch_;
  uint64_t seed_;
  bool shuffle_;
  DataPlace from_;
};

}  // namespace partita
