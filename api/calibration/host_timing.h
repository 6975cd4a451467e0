#pragma once

#include "api/device.h"

namespace partita {

// Bytes/s in each direction, for the slowest rank.
struct HostRates {
  double one_way = 0;
  double both_ways = 0;
};

// All ranks copy at once, as a node's devices may share their links to its memory.
HostRates TimeHostLink(const Ranks& ranks, Backend& backend);

}  // namespace partita
