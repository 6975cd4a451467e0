#pragma once

#include "frontend/lora/adapters.h"

namespace partita {

// Throws InputError if a weight that would change also serves something without an adapter.
void RequireMergeable(const Adapters& adapters);

// Reads the base with each adapter added into its layer's weight, in float64. It takes runs of
// whole rows, and holds one adapter at a time. `adapters` must outlive the result.
WeightReader MergedWeights(const Adapters& adapters, WeightReader weights);

}  // namespace partita
