#include "cost_model/traffic_cost.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <vector>

namespace partita {

std::string_view NameOf(TrafficKind kind) {
  constexpr std::array<std::string_view, 6> kNames = {"all_reduce", "all_gather", "reduce_scatter",
                                                      "all_to_all", "send",       "receive"};
  return kNames[static_cast<int>(kind)];
}

Spread SpreadOf(const Cluster& cluster, std::span<const int> ranks) {
  std::vector<int> nodes;
  for (const int rank : ranks) nodes.push_back(cluster.NodeOf(rank));
  std::ranges::sort(nodes);
  return {static_cast<int>(std::unique(nodes.begin(), nodes.end()) - nodes.begin()),
          static_cast<int>(ranks.size())};
}

double SentBytes(TrafficKind kind, int group_size, double bytes) {
  if (kind == TrafficKind::kSend || kind == TrafficKind::kReceive) return bytes;
  return (kind == TrafficKind::kAllReduce ? 2 : 1) * bytes * (group_size - 1) / group_size;
}

double TrafficSeconds(const Cluster& cluster, TrafficKind kind, Spread spread, double bytes) {
  if (spread.size == 1) return 0;
  const Link& inside = cluster.inside_node;
  const Link& between = cluster.between_nodes;
  const double passes = kind == TrafficKind::kAllReduce ? 2 : 1;
  const double sent = SentBytes(kind, spread.size, bytes);
  const double per_node = static_cast<double>(spread.size) / spread.nodes;
  const double inside_hops = passes * (per_node - 1) * inside.hop_seconds;
  if (spread.nodes == 1) return inside.latency_seconds + inside_hops + sent / inside.bandwidth;

  // A ring leaves a node once, over the network shares of all its members there. An all-to-all
  // sends each member's own data out.
  const double share = between.bandwidth / cluster.devices_per_node;
  const double leaving =
      kind == TrafficKind::kAllToAll ? SentBytes(kind, spread.nodes, bytes) : sent / per_node;
  const double hops = passes * std::log2(spread.nodes) * between.hop_seconds;
  return between.latency_seconds + inside_hops + hops +
         std::max(leaving / share, per_node > 1 ? sent / inside.bandwidth : 0);
}

}  // namespace partita
