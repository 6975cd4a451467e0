#pragma once

#include <cstdint>

#include "api/job.h"
#include "cost_model/cluster.h"
#include "program/plan/plan.h"

namespace partita {

// What validating under a training plan takes on the fullest GPU, beyond what training leaves it:
// its batch, communicators and links that training lacks, and a larger workspace.
int64_t ValidationBytes(const Job& training, const Plan& plan, const Cluster& cluster);

}  // namespace partita
