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

}  // namespace

BatchOrder::BatchOrder(int64_t rows, int64_t batch, uint64_t seed, bool shuffle)
    : rows_(rows), batch_(batch), seed_(seed), shuffle_(shuffle) {
  PARTITA_CHECK(batch > 0);
  if (rows < batch) {
    throw InputError("the data has {} rows, too few for a batch of {}; lower --batch or add data",
                     rows, batch);
  }
}

std::vector<int64_t> BatchOrder::RowsOfStep(int64_t step) const {
  PARTITA_CHECK(step >= 0);
  std::vector<int64_t> rows(batch_);
  std::iota(rows.begin(), rows.end(), step % steps_per_epoch() * batch_);
  if (shuffle_) {
    for (int64_t& row : rows) row = Shuffled(row, step / steps_per_epoch());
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
