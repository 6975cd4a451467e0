#pragma once

#include <optional>

#include "runtime/cuda/kernel_table.h"

namespace partita::cuda {

// The kernels that are tuned for the patterns which nearly all models have. Nothing if the call is
// none of those, or has shapes or types that only its plain kernel takes.
std::optional<Prepared> PrepareTuned(const Device& device, const Call& call);

}  // namespace partita::cuda
