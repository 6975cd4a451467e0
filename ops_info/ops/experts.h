#pragma once

#include <functional>
#include <vector>

#include "ops_info/builder.h"

namespace partita {

// The weights of all experts of a layer. A gated expert has two projections, of which the gate's
// comes first. Any other has one.
struct ExpertWeights {
  Value up;         // [experts, projections, inner width, width]
  Value down;       // [experts, width, inner width]
  Value up_bias;    // [experts, projections, inner width]. Both biases are empty, or neither is.
  Value down_bias;  // [experts, width]
};

// An expert's activation, from its projections, written with elementwise operators and scalars.
using ExpertFunction = std::function<Value(const std::vector<Value>& projections)>;

// Each token's sum, over its choices, of the gate times what the chosen expert makes of the token.
// `x` is [batch, sequence, width] or [tokens, width]. `ids` is int64 and `gates` is float32, and
// both have the choices in place of the width. An id that names no expert counts for nothing.
Value Experts(Value x, Value ids, Value gates, const ExpertWeights& weights,
              const ExpertFunction& activation);

}  // namespace partita
