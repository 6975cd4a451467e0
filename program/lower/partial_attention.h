#pragma once

// Attention over only some of a row's keys, in ordinary elementwise operators around its kernels.

#include <cstdint>
#include <vector>

#include "program/lower/local_arrays.h"

namespace partita {

// The keys from position `first` on. With a `period`, only the first `run` of every so many.
struct KeySubset {
  // How many of them lie before a position.
  int64_t CountBefore(int64_t position) const;
  LocalArray CountBefore(LocalArrays& arrays, const LocalArray& positions) const;

  int64_t first = 0;
  int64_t run = 0;
  int64_t period = 0;
};

// From the output and the log-sum-exp of the same queries over separate keys, the same two over all
// of those keys. They are of `types`. A query that saw no key gets zeros, and minus infinity.
std::vector<LocalArray> JoinAttention(LocalArrays& arrays,
                                      const std::vector<std::vector<LocalArray>>& parts,
                                      const std::vector<TensorType>& types);

}  // namespace partita
