#pragma once

#include "cost_model/mesh_links.h"
#include "cost_model/operator_cost.h"
#include "planner/stage/cost_table.h"

namespace partita {

// What lies around the routed experts of a layer, for one micro-batch on one rank.
struct ExchangeSetting {
  double other_seconds = 0;      // The rest of the layer's compute, forward and backward.
  bool is_redone_whole = false;  // Recomputation would also send the results back.
};

// The entry in its table of an operator whose tokens travel. Compute hides `hidden_share` of the
// traffic that runs beside it.
Cost CostWithExchange(const OperatorCost& cost, const ExchangeSetting& setting,
                      double hidden_share);

// What an exchange along these axes holds only once in a stage, however many layers that has: its
// links to its peers, and buffers for each of the `passes` that run at a time.
double RoomForExchange(const OperatorCost& cost, const MeshLinks& links, AxisSet axes, int passes);

}  // namespace partita
