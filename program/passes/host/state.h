#pragma once

#include "program/program.h"

namespace partita {

// Makes the update work on the device's copies of the persistent buffers that lie on the host. Each
// comes a little ahead of its use, and leaves right after it. What only a fused update reads
// passes in pieces of bounded size, and anything else whole.
void StreamHostState(Program& program);

}  // namespace partita
