#pragma once

#include <cstdint>

#include "program/program.h"

namespace partita {

// A bound on the whole workspace of one call.
int64_t GpuWorkspaceBytes(const Call& call);

// The one workspace that a program's kernels share on a GPU, beside its arena.
int64_t PredictGpuWorkspaceBytes(const Program& program);

// The whole step's data, which a GPU holds outside the arena while the next step's arrives.
int64_t GpuBatchBytes(const Program& program);

}  // namespace partita
