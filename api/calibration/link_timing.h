#pragma once

#include <vector>

#include "api/device.h"
#include "cost_model/fit/fit.h"

namespace partita {

struct LinkTiming {
  std::vector<TrafficSample> samples;
  double busy_share = 0;  // As in a Link.
};

// Times every kind of traffic among the first `count` ranks, in sizes that grow until one takes
// `long_seconds`. `cluster` has their device fitted. All ranks call it; the first has the result.
LinkTiming TimeLink(const Ranks& ranks, Backend& backend, const Cluster& cluster, int count,
                    double long_seconds);

}  // namespace partita
