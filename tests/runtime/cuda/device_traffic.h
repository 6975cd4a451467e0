#pragma once

#include "runtime/backend.h"

namespace partita {

// Every rank of `world` calls this. It runs CheckTraffic's kinds of traffic on the device's memory,
// among all ranks, in pairs and in reverse, with parts of several sizes.
void CheckDeviceTraffic(Backend& backend, World& world);

}  // namespace partita
