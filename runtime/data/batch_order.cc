#include "runtime/data/batch_order.h"

#include <algorithm>
#include <bit>
#include <numeric>
#include <utility>

#include "graph/error.h"
#include "ops_info/ops/philox.h"

namespace partita {
namespace {

constexpr int kRounds = 8;
// Halves of fewer bits mix poorly.
constexpr int kMinHalfBits = 3;
// Far from the streams of dropout, which count up from 0 under the same seed.
constexpr uint64_t kFirstStream = 0xFFFF'FF00;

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

BatchOrder::BatchOrder(int64_t rows, int64_t batch, uint64_t seed, bool shuffle,
                       const DataPlace& from)
    : rows_(rows), batch_(batch), seed_(seed), shuffle_(shuffle), from_(from) {
  PARTITA_CHECK(batch > 0);
  if (rows < batch) {
    throw InputError("the data has {} rows, too few for a batch of {}; lower `batch` or add data",
                     rows, batch);
  }
}

int64_t BatchOrder::StepsFor(int64_t epochs) const {
  if (epochs <= from_.epoch) return from_.step;
  return from_.step + StepsLeftInEpoch(from_, rows_, batch_) +
         (epochs - from_.epoch - 1) * (rows_ / batch_);
}

std::vector<int64_t> BatchOrder::RowsOfStep(int64_t step) const {
  PARTITA_CHECK(step >= from_.step);
  const DataPlace place = PlaceAtStep(step, from_, rows_, batch_);
  std::vector<int64_t> rows(batch_);
  std::iota(rows.begin(), rows.end(), place.rows);
  if (shuffle_) {
    for (int64_t& row : rows) row = Shuffled(row, place.epoch);
  }
  return rows;
}

// A Feistel network permutes the numbers below a power of 4. Applying it until the result is a
// row again permutes the rows.
int64_t BatchOrder::Shuffled(int64_t position, int64_t epoch) const {
  const int half_bits = std::max<int>((std::bit_width<uint64_t>(rows_ - 1) + 1) / 2, kMinHalfBits);
  const uint64_t mask = (uint64_t{1} << half_bits) - 1;
  uint64_t value = position;
  do {
    uint64_t left = value >> half_bits;
    uint64_t right = value & mask;
    for (int round = 0; round < kRounds; ++round) {
      const uint64_t noise = RandomWords(seed_, epoch, kFirstStream + round, right).word[0];
      left = std::exchange(right, (left + noise) & mask);
    }
    value = left << half_bits | right;
  } while (value >= rows_);
  return value;
}

}  // namespace partita
