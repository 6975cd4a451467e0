#pragma once

#include <vector>

#include "runtime/comm/world.h"

namespace partita {

// All ranks, this rank's pair, and all ranks in reverse.
std::vector<std::vector<int>> GroupsToCheck(const World& world);

// Every member of `group`, which is for host memory, calls this. It runs each kind of traffic, with
// parts of up to a few times `count` elements, and reports wrong values as test failures.
void CheckTraffic(Communicator& group, int64_t count);

// The same in the world's own groups, with what only they promise: a sum is rounded once, and
// traffic may start in any order.
void CheckTraffic(World& world, int64_t count);

}  // namespace partita
