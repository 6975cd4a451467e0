#pragma once

#include "runtime/comm/world.h"
#include "runtime/cuda/gpu_place.h"
#include "runtime/cuda/loader.h"

namespace partita {

// Spreads the ranks over the GPUs that they see, which their UUIDs tell apart, whatever their
// numbers. All ranks call it together, each with at least one.
GpuPlace PlaceOnGpus(World& world, const std::vector<GpuFacts>& visible);

}  // namespace partita
