#pragma once

#include <cstdint>

#include "api/ranks.h"
#include "program/program.h"

namespace partita {

// What each rank may plan to keep on its host, by the memory that the nodes have free now.
int64_t HostShare(const Ranks& ranks);

// Throws SharedError if a node cannot hold what its ranks' programs keep on the host. The system
// would grant such memory, and end the job as it was filled. On CPUs the other arena counts too.
void RequireHostMemory(const Ranks& ranks, const Program& program, bool on_cpu);

}  // namespace partita
