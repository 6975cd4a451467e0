#pragma once

// The ways to get a World: JoinMpiWorld under mpirun, WorldOf for the caller's MPI communicator,
// MakeSoloWorld for one rank, and RunLocalWorld for ranks that are threads.

#include "runtime/comm/launcher.h"
#include "runtime/comm/local_world.h"
#include "runtime/comm/mpi_world.h"
