#pragma once

// What Dropout and Attention share.

#include <cstdint>

#include "graph/array.h"
#include "ops_info/ops/checks.h"
#include "ops_info/ops/philox.h"

namespace partita {

inline void ExpectDropout(double rate, const TensorType& key) {
  if (!(rate >= 0 && rate < 1)) {
    throw InputError("the dropout rate is {}, but must be at least 0 and less than 1", rate);
  }
  ExpectType(key, {DType::kInt64, {3}}, "the random key");
}

// The mask of one operator in one step.
class DropoutMask {
 public:
  DropoutMask(const Array& key, int64_t stream, double rate)
      : key_(key.ToInts()), stream_(stream), rate_(rate) {}

  // Where the micro-batch starts in the batch.
  int64_t first_row() const { return key_[2]; }

  double Apply(double x, int64_t global_index) const {
    return Keep(key_[0], key_[1], stream_, global_index, rate_) ? x / (1 - rate_) : 0;
  }

 private:
  std::vector<int64_t> key_;
  int64_t stream_;
  double rate_;
};

}  // namespace partita
