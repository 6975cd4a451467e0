#pragma once

#include <map>
#include <vector>

#include "cost_model/cluster.h"
#include "program/program.h"

namespace partita {

// What one rank's traffic queues on.
enum class Wire : uint8_t { kInsideNode, kBetweenNodes, kMessages, kCount };

// A segment as the other ranks see it: stretches of local work, and the traffic between them.
struct SegmentPrice {
  struct Event {
    double compute_seconds = 0;  // Before it.
    double traffic_seconds = 0;  // Before it, in collectives that were folded in.
    const TrafficStep* start = nullptr;
    double seconds = 0;  // Of the traffic that starts.
    Wire wire = Wire::kInsideNode;
    int wait = kNone;  // A request.
  };

  std::vector<Event> events;
  std::map<TrafficKind, int64_t> traffic_counts;
};

// Traffic that ends in the segment that starts it is folded in, unless its group is `watched`.
std::vector<SegmentPrice> PriceSegments(const Program& program, const Cluster& cluster,
                                        const std::vector<bool>& watched);

// What compute loses to traffic of `seconds` of which it waited for `exposed`.
double OverlapLoss(const Cluster& cluster, double seconds, double exposed);

}  // namespace partita
