#pragma once

// The host's part in balancing routed experts.

#include "api/session.h"

namespace partita {

// What turns the sum of all rows' and layers' imbalances into their part of the mean loss.
double ImbalanceWeight(const Job& job);

// All ranks must call these two together.

// Before a step with a balancing loss. The update divides every gradient by the count of labels, so
// the imbalances' gradient starts that many times as large.
void SeedImbalances(Session& session, const Session::Batch& batch, double seed_gradient);
// After a training step of a model with routers.
RoutingReport ReadRouting(const Session& session);

// Moves each routing bias by the job's rate, against its expert's load.
void MoveRoutingBiases(const RoutingReport& routing, Session& session);

}  // namespace partita
