#pragma once

#include <cstdint>

#include "program/program.h"

namespace partita {

// An estimate of the one workspace that a program's kernels share, beside its arena. Only a back
// end knows the true size.
int64_t EstimateWorkspaceBytes(const Program& program);

}  // namespace partita
