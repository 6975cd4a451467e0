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
  // For one query, out of `keys` keys. Neither end of the range is lower for a later query.
  PARTITA_HOST_DEVICE KeyRange KeysOf(int64_t query, int64_t keys) const {
    return {0, causal && query < keys ? query + 1 : keys};
  }

  // All that any query of a run sees.
  KeyRange KeysOfRun(int64_t first_query, int64_t queries, int64_t keys) const {
    return {KeysOf(first_query, keys).begin, KeysOf(first_query + queries - 1, keys).end};
  }

  // The share of the scores that it leaves. Where queries are split, that of the busiest rank.
  double ShareSeen(int64_t queries, int64_t keys) const {
    if (!causal) return 1;
    return 1 - 0.5 * std::min(queries, keys) / std::max<int64_t>({queries, keys, 1});
  }

  bool HidesKeys() const { return causal; }

  bool causal = false;  // Query i sees the keys up to i.
};

}  // namespace partita
