#include "program/segment_price.h"

#include <algorithm>
#include <array>
#include <set>
#include <unordered_map>

#include "cost_model/kernel_cost.h"

namespace partita {
namespace {

class Pricer {
 public:
  Pricer(const Program& program, const Cluster& cluster, const std::vector<bool>& watched)
      : program_(program),
        cluster_(cluster),
        device_(cluster.DeviceOf(program.rank)),
        watched_(watched) {
    for (const Group& group : program.groups) spreads_.push_back(SpreadOf(cluster, group.ranks));
  }

  SegmentPrice Price(const Segment& segment) {
    std::set<int> awaited;
    for (const Step& step : segment.steps) {
      if (const auto* wait = std::get_if<WaitStep>(&step.action)) awaited.insert(wait->request);
    }
    SegmentPrice price;
    SegmentPrice::Event event;
    double now = 0;
    std::array<double, static_cast<int>(Wire::kCount)> busy_until{};
    std::map<int, std::pair<double, double>> folded;  // By request: its length and its end.
    for (const Step& step : segment.steps) {
      if (const auto* traffic = std::get_if<TrafficStep>(&step.action)) {
        ++price.traffic_counts[traffic->kind];
        const double seconds = SecondsOf(*traffic);
        if (awaited.contains(traffic->request) && !watched_[traffic->group]) {
          double& busy = busy_until[static_cast<int>(WireOf(*traffic))];
          busy = std::max(busy, now) + seconds;
          folded[traffic->request] = {seconds, busy};
          continue;
        }
        event.start = traffic;
        event.seconds = seconds;
        event.wire = WireOf(*traffic);
      } else if (const auto* wait = std::get_if<WaitStep>(&step.action)) {
        if (const auto found = folded.find(wait->request); found != folded.end()) {
          const auto [seconds, end] = found->second;
          const double exposed = std::max(end - now, 0.0);
          const double lost = exposed + OverlapLoss(cluster_, seconds, exposed);
          event.traffic_seconds += lost;
          now += lost;
          continue;
        }
        event.wait = wait->request;
      } else {
        const double seconds = ComputeSeconds(step);
        event.compute_seconds += seconds;
        now += seconds;
        continue;
      }
      price.events.push_back(std::exchange(event, {}));
    }
    price.events.push_back(event);
    return price;
  }

 private:
  Wire WireOf(const TrafficStep& traffic) const {
    if (program_.groups[traffic.group].channel != 0) return Wire::kMessages;
    return spreads_[traffic.group].nodes > 1 ? Wire::kBetweenNodes : Wire::kInsideNode;
  }

  double SecondsOf(const TrafficStep& traffic) const {
    if (traffic.kind == TrafficKind::kReceive) return 0;  // The sender pays.
    return TrafficSeconds(cluster_, traffic.kind, spreads_[traffic.group], traffic.Bytes());
  }

  double ComputeSeconds(const Step& step) {
    if (const auto* kernel = std::get_if<KernelStep>(&step.action)) {
      const auto [entry, is_new] = kernel_seconds_.try_emplace(kernel->call.get());
      if (is_new) entry->second = KernelSeconds(device_, kernel->call->op, *kernel->call);
      return entry->second;
    }
    if (const auto* copy = std::get_if<CopyStep>(&step.action)) {
      return MemorySeconds(device_, 2.0 * NumElements(copy->copy.extents) * SizeOf(copy->dtype));
    }
    const BufferId buffer = step.writes.empty() ? step.reads[0] : step.writes[0];
    return MemorySeconds(device_, program_.buffers[buffer].bytes);
  }

  const Program& program_;
  const Cluster& cluster_;
  const Device& device_;
  const std::vector<bool>& watched_;
  std::vector<Spread> spreads_;
  std::unordered_map<const Call*, double> kernel_seconds_;
};

}  // namespace

std::vector<SegmentPrice> PriceSegments(const Program& program, const Cluster& cluster,
                                        const std::vector<bool>& watched) {
  Pricer pricer(program, cluster, watched);
  std::vector<SegmentPrice> prices;
  for (const Segment& segment : program.segments) prices.push_back(pricer.Price(segment));
  return prices;
}

double OverlapLoss(const Cluster& cluster, double seconds, double exposed) {
  return cluster.overlap_slowdown * std::max(seconds - exposed, 0.0);
}

}  // namespace partita
