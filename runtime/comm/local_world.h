#pragma once

#include <functional>
#include <memory>

#include "runtime/comm/traffic_limits.h"
#include "runtime/comm/world.h"

namespace partita {

// Runs `body` as each of `size` ranks, which are threads of this process. If one throws, the
// others' waits throw too, and the first exception is thrown again here. A wait throws as soon as
// every rank is waiting or has ended, so a deadlock is an error. Abort ends the process.
void RunLocalWorld(int size, const std::function<void(World&)>& body,
                   const TrafficLimits& limits = {});

// A world of one rank, on the calling thread.
std::unique_ptr<World> MakeSoloWorld(const TrafficLimits& limits = {});

}  // namespace partita
