#pragma once

#include <optional>
#include <vector>

#include "graph/array.h"
#include "graph/shard.h"
#include "runtime/comm/communicator.h"

namespace partita {

struct ShardValues {
  Shard shard;
  Array values;
};

// Puts every member's shards of one tensor together on the first. All members of `group`, which is
// for host memory, must call it. Returns nothing on the others, and also if no member has a shard.
std::optional<Array> GatherOnFirst(Communicator& group, const TensorType& type,
                                   const std::vector<ShardValues>& mine);

}  // namespace partita
