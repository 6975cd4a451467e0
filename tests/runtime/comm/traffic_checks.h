#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "runtime/comm/world.h"

namespace partita {

// Makes the communicator under test, for host memory, among these ranks.
using GroupMaker = std::function<std::unique_ptr<Communicator>(const std::vector<int>&)>;

// Every rank of `world` calls this. It runs each kind of traffic, with parts of up to a few times
// `count` elements, and reports wrong values as test failures.
void CheckTraffic(World& world, int64_t count, const GroupMaker& make_group);

// With the world's own groups.
void CheckTraffic(World& world, int64_t count);

}  // namespace partita
