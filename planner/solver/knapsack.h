#pragma once

// One option for each of some items, in the least time, within two limits on memory.

#include <vector>

#include "planner/solver/cost_graph.h"

namespace partita {

// What a choice takes.
struct Demand {
  double seconds = 0;
  double bytes = 0;
  double host_bytes = 0;
  double temporary_bytes = 0;  // Items take turns at these, so only the most counts.

  double PeakBytes() const { return bytes + temporary_bytes; }
  void Add(const Demand& other, int count = 1);
};

// Seconds for each byte.
struct BytePrices {
  double device = 0;
  double host = 0;

  auto operator<=>(const BytePrices&) const = default;
};

// Memory is all that counts at these, and that of the device more than that of the host.
inline constexpr BytePrices kHighestPrices{1, 0.5};

struct Knapsack {
  // Items that have the same options.
  struct Group {
    int items = 0;
    std::vector<Demand> options;
  };
  // For each group, how many of its items take each option.
  using Packing = std::vector<std::vector<int>>;

  std::vector<Group> groups;
  double limit = kInfeasible;
  double host_limit = kInfeasible;

  Demand DemandOf(const Packing& packing) const;
  bool Holds(const Demand& demand) const {
    return demand.PeakBytes() <= limit && demand.host_bytes <= host_limit;
  }
  // About the least on the device that the host's limit allows.
  Packing Leanest() const;
  // Changes one item after another, each time the one that gains most for its share of the room
  // that is left. The packing must be within the limits, and stays so.
  Packing Improved(Packing packing) const;
  // The prices that give the highest lower bound, to a quarter of a doubling.
  BytePrices BestPrices() const;
};

}  // namespace partita
