#pragma once

#include <cstdint>

#include "cost_model/cluster.h"
#include "ops_info/builder.h"
#include "program/plan/plan.h"

namespace partita {

// A classifier of token sequences with odd sizes and three layers of routed experts. The seed draws
// their forms, which weights train, and how lopsided each router is. Token 0 chooses no expert.
void BuildRoutedModel(GraphBuilder& builder, uint64_t seed);

// A random plan for all of the cluster's devices in which tokens travel on every stage of several
// ranks, with a random capacity and overlap.
Plan RandomExchangePlan(const StepGraph& step, const Cluster& cluster, uint64_t seed);

}  // namespace partita
