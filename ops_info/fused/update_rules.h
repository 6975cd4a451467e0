#pragma once

#include <string_view>

namespace partita {

// Whether an operator is an optimizer's whole update, which FusedUpdate can do for many parameters
// at once. Its inputs are the weight and its state, the gradient, the settings and the totals.
inline bool IsUpdateRule(std::string_view op) { return op == "AdamWUpdate" || op == "SgdUpdate"; }

}  // namespace partita
