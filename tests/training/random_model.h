#pragma once

#include <cstdint>

#include "ops_info/builder.h"
#include "planner/request.h"

namespace partita {

// A classifier of token sequences with odd sizes, whose layers are drawn from the seed: branches,
// reshapes, broadcasts, tied weights, attention and dropout.
void BuildRandomModel(GraphBuilder& builder, uint64_t seed);

// A random strategy, with stages, chunks, micro-batches and a schedule that suit any such model.
SearchOptions RandomSearchOptions(int ranks, uint64_t seed);

}  // namespace partita
