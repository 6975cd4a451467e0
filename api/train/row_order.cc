#include "api/row_order.h"

#include <algorithm>

namespace partita {
namespace {

int64_t StepsLeftInEpoch(const DataPlace& place, int64_t rows, int64_t batch) {
  return std::max<int64_t>(rows - place.rows, 0) / batch;
}

}  // namespace

DataPlace PlaceAtStep(int64_t step, const DataPlace& from, int64_t rows, int64_t batch) {
  if (rows < batch) return {step};  // A caller that brings its own batches.
  const int64_t steps = step - from.step;
  const int64_t left = StepsLeftInEpoch(from, rows, batch);
  if (steps < left) return {step, from.epoch, from.rows + steps * batch};
  const int64_t steps_per_epoch = rows / batch;
  return {step, from.epoch + 1 + (steps - left) / steps_per_epoch,
          (steps - left) % steps_per_epoch * batch};
}

RowOrder::RowOrder(int64_t rows, int64_t batch, uint64_t seed, bool shuffle, const DataPlace& from)
    : rows_(rows),
      batch_(batch),
      leftover_rows_(BatchOrder(rows, batch, seed, shuffle).leftover_rows()),
      row_by_row_(rows, 1, seed, shuffle),
      from_(from) {}

int64_t RowOrder::StepsFor(int64_t epochs) const {
  if (epochs <= from_.epoch) return from_.step;
  return from_.step + StepsLeftInEpoch(from_, rows_, batch_) +
         (epochs - from_.epoch - 1) * (rows_ / batch_);
}

std::vector<int64_t> RowOrder::RowsOfStep(int64_t step) const {
  const DataPlace place = PlaceAtStep(step, from_, rows_, batch_);
  std::vector<int64_t> rows(batch_);
  for (int64_t i = 0; i < batch_; ++i)
    rows[i] = row_by_row_.RowsOfStep(place.epoch * rows_ + place.rows + i)[0];
  return rows;
}

}  // namespace partita
