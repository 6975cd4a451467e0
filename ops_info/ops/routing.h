#pragma once

// How a model shows its routers to the training step, which balances them.

#include <cstdint>
#include <string_view>

#include "ops_info/builder.h"

namespace partita {

inline constexpr std::string_view kRoutingOp = "Routing";
inline constexpr std::string_view kExpertLoadOp = "ExpertLoad";

// Marks a routed layer, and returns the ids for its experts to read.
//   ids     int64 [rows, tokens, k]: the experts that each token chose.
//   shares  [rows, tokens, experts]: each expert's share of the token's scores, without any bias.
//   bias    Empty, or the fixed parameter [experts] that is added to the scores for the choice.
Value RoutedBy(Value ids, Value shares, Value bias = {});

// How often each expert is among `ids`, as int64 [experts], or with `by_row` as [rows, 1, experts].
// An id that names no expert does not count.
Value ExpertLoad(Value ids, int64_t experts, bool by_row);

}  // namespace partita
