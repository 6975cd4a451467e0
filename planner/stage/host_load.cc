#include "planner/stage/host_load.h"

#include <algorithm>

#include "cost_model/host_link.h"
#include "cost_model/kernel_cost.h"

namespace partita {

double HostLoad::ExposedSeconds(double block_bytes) const {
  const double covered = cover_seconds / (block_bytes * seconds_for_byte);
  // The backward pass is twice as long.
  return seconds_for_byte *
         (std::max(1 - covered, least_exposed) + std::max(1 - 2 * covered, least_exposed));
}

double HostLoad::StatePrice(BytePrices prices) const {
  if (state == HostUse::kIfItPays) return prices.device - prices.host;
  return state == HostUse::kAlways ? kInfeasible : 0;
}

double StreamingSeconds(const Device& device, double state_bytes, double gather_seconds,
                        double hidden_seconds) {
  const double copy = HostCopySeconds(device, state_bytes, /*both_ways=*/true);
  if (!device.IsGpu()) return 2 * copy + hidden_seconds;
  // The update's kernel runs under the copies too.
  const double before = MemorySeconds(device, 2 * state_bytes) + gather_seconds - hidden_seconds;
  return std::max(std::max(copy, gather_seconds) - before, copy / 10);
}

}  // namespace partita
