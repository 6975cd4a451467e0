#pragma once

#include "runtime/cuda/kernel_table.h"

namespace partita::cuda {

// By cuDNN. Padding that is uneven, or wider than the kernel's reach, goes through the workspace.
Prepared PrepareConv(Device& device, const Call& call);
Prepared PrepareConvGradInput(Device& device, const Call& call);
Prepared PrepareConvGradWeight(Device& device, const Call& call);

}  // namespace partita::cuda
