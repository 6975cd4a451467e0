#pragma once

#include <algorithm>
#include <cstdint>

#include "ops_info/ops/host_device.h"

namespace partita {

// The keys from `begin` up to, but not including, `end`.
struct KeyRange {
  int64_t begin = 0;
  int64_t end = 0;
};

// Which keys a query of attention sees, as far as positions decide it. Positions are global.
// Kernels and prices ask this, so such a mask is never stored.
struct PositionMask {
  // For one query, out of `keys` keys, whose document starts at `document_start`. Neither end of
  // the range is lower for a later query. Whatever the start, the range lies within the keys.
  PARTITA_HOST_DEVICE KeyRange KeysOf(int64_t query, int64_t keys,
                                      int64_t document_start = 0) const {
    const int64_t end = causal && query < keys ? query + 1 : keys;
    int64_t begin = window > 0 && query >= window ? query - window + 1 : 0;
    if (begin < document_start) begin = document_start;
    return {begin < end ? begin : end, end};
  }

  // All that any query of a run sees.
  KeyRange KeysOfRun(int64_t first_query, int64_t queries, int64_t keys) const {
    return {KeysOf(first_query, keys).begin, KeysOf(first_query + queries - 1, keys).end};
  }

  // The share of the scores that it leaves. Where queries are split, that of the busiest rank.
  double ShareSeen(int64_t queries, int64_t keys) const {
    if (!causal) return 1;
    const double up_to_query =
        1 - 0.5 * std::min(queries, keys) / std::max<int64_t>({queries, keys, 1});
    if (window == 0 || queries == 0) return up_to_query;
    // The scores before the windows form a triangle, less the tip that earlier ranks have.
    const double side = std::max<int64_t>(keys - window, 0);
    const double tip = std::max(side - queries, 0.0);
    return up_to_query - 0.5 * (side * side - tip * tip) / queries / keys;
  }

  bool HidesKeys() const { return causal; }

  bool causal = false;  // Query i sees the keys up to i.
  int64_t window = 0;   // If not 0, it sees only the last so many of those.
};

}  // namespace partita
