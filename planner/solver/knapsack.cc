#include "planner/solver/knapsack.h"

#include <algorithm>
#include <cmath>
#include <optional>
#include <utility>

namespace partita {
namespace {

constexpr int kStepsInDoubling = 4;
constexpr int kLowestStep = -50 * kStepsInDoubling;
constexpr int kHighestStep = -10 * kStepsInDoubling;

double CostAt(const Demand& demand, BytePrices prices) {
  return demand.seconds + prices.device * demand.bytes + prices.host * demand.host_bytes;
}

// What it adds to the total to give one item another option.
Demand ChangeOf(const Demand& from, const Demand& to, const Demand& total) {
  return {to.seconds - from.seconds, to.bytes - from.bytes, to.host_bytes - from.host_bytes,
          std::max(to.temporary_bytes - total.temporary_bytes, 0.0)};
}

// Makes the change that `rank` puts lowest, of those that it ranks at all. False if there is none.
template <typename Rank>
bool MakeBestChange(const Knapsack& knapsack, const Rank& rank, Knapsack::Packing& packing) {
  const Demand total = knapsack.DemandOf(packing);
  decltype(rank(total, total)) best;
  std::pair<int*, int*> counts;
  for (size_t g = 0; g < packing.size(); ++g) {
    const std::vector<Demand>& options = knapsack.groups[g].options;
    for (size_t from = 0; from < options.size(); ++from) {
      for (size_t to = 0; to < options.size() && packing[g][from] > 0; ++to) {
        const auto own = rank(total, ChangeOf(options[from], options[to], total));
        if (!own || (best && *best <= *own)) continue;
        best = own;
        counts = {&packing[g][from], &packing[g][to]};
      }
    }
  }
  if (!best) return false;
  --*counts.first;
  ++*counts.second;
  return true;
}

double PriceAt(int step) { return std::exp2(1.0 * step / kStepsInDoubling); }

// The price at which a concave function is highest.
template <typename Function>
double PriceAtPeak(const Function& value) {
  int low = kLowestStep;
  for (int high = kHighestStep; low < high;) {
    const int middle = low + (high - low) / 2;
    if (value(PriceAt(middle)) < value(PriceAt(middle + 1))) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  return PriceAt(low);
}

}  // namespace

void Demand::Add(const Demand& other, int count) {
  if (count == 0) return;
  seconds += count * other.seconds;
  bytes += count * other.bytes;
  host_bytes += count * other.host_bytes;
  temporary_bytes = std::max(temporary_bytes, other.temporary_bytes);
}

Demand Knapsack::DemandOf(const Packing& packing) const {
  Demand total;
  for (size_t g = 0; g < groups.size(); ++g) {
    for (size_t i = 0; i < packing[g].size(); ++i) total.Add(groups[g].options[i], packing[g][i]);
  }
  return total;
}

Knapsack::Packing Knapsack::Leanest() const {
  Packing packing;
  for (const auto& [items, options] : groups) {
    const auto size = [&](const Demand& option) {
      Demand all;
      all.Add(option, items);
      return std::pair(all.PeakBytes() + kHighestPrices.host * all.host_bytes, all.seconds);
    };
    const auto leanest = std::ranges::min_element(options, {}, size);
    packing.emplace_back(options.size())[leanest - options.begin()] = items;
  }
  // What must leave the host does so for the fewest bytes of the device, and else for most gain.
  const auto rank = [&](const Demand& total,
                        const Demand& change) -> std::optional<std::pair<double, double>> {
    const double freed = std::min(-change.host_bytes, total.host_bytes - host_limit);
    if (freed <= 0) return std::nullopt;
    return std::pair(std::round(100 * change.PeakBytes() / freed), change.seconds / freed);
  };
  for (bool changed = true; changed;) changed = MakeBestChange(*this, rank, packing);
  return packing;
}

Knapsack::Packing Knapsack::Improved(Packing packing) const {
  const auto rank = [&](const Demand& total, const Demand& change) -> std::optional<double> {
    const double room = limit - total.PeakBytes();
    const double host_room = host_limit - total.host_bytes;
    if (change.seconds >= 0 || change.PeakBytes() > room || change.host_bytes > host_room)
      return std::nullopt;
    const auto share = [](double more, double left) { return more > 0 ? more / left : 0; };
    return (share(change.PeakBytes(), room) + share(change.host_bytes, host_room)) /
           -change.seconds;
  };
  for (bool changed = true; changed;) changed = MakeBestChange(*this, rank, packing);
  return packing;
}

BytePrices Knapsack::BestPrices() const {
  const auto bound = [&](BytePrices prices) {
    double sum = -prices.device * limit - (prices.host > 0 ? prices.host * host_limit : 0);
    for (const auto& [items, options] : groups) {
      double least = kInfeasible;
      for (const Demand& option : options) least = std::min(least, CostAt(option, prices));
      sum += items * least;
    }
    return sum;
  };
  const auto with_best_host = [&](double device) {
    if (host_limit == kInfeasible) return BytePrices{device};
    return BytePrices{device, PriceAtPeak([&](double host) { return bound({device, host}); })};
  };
  return with_best_host(PriceAtPeak([&](double device) { return bound(with_best_host(device)); }));
}

}  // namespace partita
