#pragma once

#include "runtime/cuda/kernel_table.h"

namespace partita::cuda {

// Attention, AttentionGrad and their packed forms: by cuDNN where it takes the call, and otherwise
// as blocks of products. It warns if cuDNN refuses a call that the plan expected it to take.
Prepared PrepareAttention(Device& device, const Call& call);

}  // namespace partita::cuda
