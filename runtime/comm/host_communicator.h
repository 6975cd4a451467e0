#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "runtime/comm/communicator.h"
#include "runtime/comm/progress.h"

namespace partita {

struct GroupMember {
  int rank = 0;  // In the world.
  // Sets this group's messages to and from the member apart from other groups'. Both agree on it.
  int channel = 0;
};

// Collectives over a transport. Members exchange their parts directly, a piece at a time, and each
// element is reduced in the order of the members, so the result does not depend on timing.
std::unique_ptr<Communicator> MakeHostCommunicator(std::shared_ptr<Progress> progress,
                                                   std::vector<GroupMember> members,
                                                   int64_t chunk_bytes, bool networked);

}  // namespace partita
