#pragma once

#include <string_view>

#include "cost_model/cluster.h"
#include "ops_info/call.h"

namespace partita {

// One operator on operands of these local types.
double KernelSeconds(const Device& device, std::string_view op, const OpTypes& types);

// That work at the device's best rates. However it is split, its parts take no less in all.
double LeastWorkSeconds(const Device& device, std::string_view op, const OpTypes& types);

// A copy or fill that reads and writes `bytes` in all.
double MemorySeconds(const Device& device, double bytes);

}  // namespace partita
