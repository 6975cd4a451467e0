#pragma once

#include <memory>

#include "runtime/comm/traffic_limits.h"
#include "runtime/comm/transport.h"
#include "runtime/comm/world.h"

namespace partita {

// The world and all that it makes are for one thread at a time.
std::unique_ptr<World> MakeWorld(std::unique_ptr<Transport> transport, const TrafficLimits& limits);

}  // namespace partita
