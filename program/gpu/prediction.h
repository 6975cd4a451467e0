#pragma once

#include <cstdint>

#include "cost_model/cluster.h"
#include "program/gpu/fp8_layout.h"
#include "program/program.h"

namespace partita {

// A bound on the whole workspace of one call.
int64_t GpuWorkspaceBytes(const Call& call, Fp8Path fp8_path = Fp8Path::kByBlocks);

// The one workspace that a program's kernels share on a GPU, beside its arena.
int64_t PredictGpuWorkspaceBytes(const Program& program, const Device& device);

// The whole step's data, which a GPU holds outside the arena while the next step's arrives.
int64_t GpuBatchBytes(const Program& program);

}  // namespace partita
