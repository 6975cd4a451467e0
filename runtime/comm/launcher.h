#pragma once

// What the environment says of how this process was started.

#include <string>

namespace partita {

bool StartedByMpirun();
// By mpirun or another PMIx launcher, such as `srun --mpi=pmix`.
bool StartedAsMpiRank();

// If this is one of several processes that cannot find each other, as under torchrun: the cause and
// the remedy. Else empty.
std::string LauncherFault();

}  // namespace partita
