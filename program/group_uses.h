#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "cost_model/cluster.h"
#include "graph/group_use.h"
#include "program/program.h"

namespace partita {

// Of one rank's programs, which share the communicator of a group that they have in common.
std::vector<GroupUse> GroupUsesOf(std::span<const Program* const> programs);
std::vector<GroupUse> GroupUsesOf(const Program& program);

// What those communicators take of the rank's device.
int64_t CommunicatorBytes(std::span<const GroupUse> uses, const Cluster& cluster, int rank);

}  // namespace partita
