#pragma once

#include <algorithm>
#include <cstdint>

#include "ops_info/ops/optimizer_math.h"
#include "runtime/cuda/kernels/operands.h"
#include "runtime/cuda/kernels/reduction.h"

namespace partita::cuda {

// One thread works out the step's factors in float64, and leaves them in the workspace.
inline constexpr int64_t kUpdateWorkspaceBytes =
    std::max(sizeof(SgdStep<float>), sizeof(AdamWStep<float>));

void LaunchAddSquares(const Operands& operands, const ReductionGrid& grid);
void LaunchSgdUpdate(const Operands& operands, int64_t count, bool decay, bool has_velocity);
void LaunchAdamWUpdate(const Operands& operands, int64_t count, bool decay);

}  // namespace partita::cuda
