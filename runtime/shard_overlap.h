#pragma once

// What two shards of one tensor share, however each factors its dimensions.

#include <cstdint>
#include <functional>
#include <vector>

#include "graph/shard.h"

namespace partita {

// Consecutive indices along one dimension that both have, by their local places in each.
struct CommonRun {
  int64_t from = 0;
  int64_t to = 0;
  int64_t size = 0;
};

// In ascending order.
std::vector<CommonRun> CommonRuns(const std::vector<Span>& from_spans,
                                  const std::vector<Span>& to_spans);

// Copies into `values`, which holds `wanted`, the elements that `stored` has too, and returns their
// count. `read` gives a box of the stored shard's own elements, a few megabytes at a time.
int64_t CopyCommon(const Shard& stored, const std::function<Array(const Shard& box)>& read,
                   const Shard& wanted, const Array& values);

}  // namespace partita
