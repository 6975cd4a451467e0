#pragma once

#include <algorithm>
#include <cstdint>

#include "ops_info/ops/optimizer_math.h"
#include "runtime/cuda/kernels/operands.h"
#include "runtime/cuda/kernels/reduction.h"

namespace partita::cuda {

inline constexpr int64_t kUpdateWorkspaceBytes =
    std::max(sizeof(SgdStep<float>), sizeof(AdamWStep<float>));

// One thread works out the step's factors in float64, and leaves them in the workspace. The totals
// follow the settings among the inputs.
template <typename Step>
const Step* LaunchStep(const Operands& operands, int settings_input, bool decay);

void LaunchAddSquares(const Operands& operands, const ReductionGrid& grid);
void LaunchSgdUpdate(const Operands& operands, int64_t count, bool decay, bool has_velocity);
void LaunchAdamWUpdate(const Operands& operands, int64_t count, bool decay);

}  // namespace partita::cuda
