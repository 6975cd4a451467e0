#pragma once

#include "runtime/cuda/kernel_table.h"

namespace partita::cuda {

// Attention, AttentionGrad and their packed forms: by cuDNN where it takes the call, and otherwise
// by the tiled kernels, with a warning that says why.
Prepared PrepareAttention(Device& device, const Call& call);

}  // namespace partita::cuda
