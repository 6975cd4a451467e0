#pragma once

#include "api/ranks.h"
#include "cost_model/cluster.h"
#include "runtime/backend.h"
#include "runtime/cuda/gpu_place.h"
#include "runtime/cuda/loader.h"

namespace partita {

// The preset nearest to the weakest of the ranks' GPUs, with the driver's figures in place of its
// own. The counts of devices are left to the caller. All ranks call it together, and get the same.
Cluster ClusterOfGpus(const Ranks& ranks, const GpuFacts& gpu, const GpuPlace& place,
                      Backend& backend);

}  // namespace partita
