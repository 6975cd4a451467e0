#pragma once

#include <string_view>

#include "cost_model/cluster.h"
#include "ops_info/call.h"

namespace partita {

struct Work;

// The names under which a device lists the speeds of what is no operator.
inline constexpr std::string_view kCopyOp = "Copy";
inline constexpr std::string_view kFillOp = "Fill";

// One operator on operands of these local types.
double KernelSeconds(const Device& device, std::string_view op, const OpTypes& types);
// The same from its work, and the type of its first input.
double WorkSeconds(const Device& device, std::string_view op, DType dtype, const Work& work);

// That work at the device's best rates. However it is split, its parts take no less in all.
double LeastWorkSeconds(const Device& device, std::string_view op, const OpTypes& types);

// A kernel that reads and writes `bytes` in all, with no arithmetic to speak of.
double MemorySeconds(const Device& device, double bytes, std::string_view op = kCopyOp);

}  // namespace partita
