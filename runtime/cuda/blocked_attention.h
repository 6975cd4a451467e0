#pragma once

#include "runtime/cuda/kernel_table.h"

namespace partita::cuda {

// Any call of the four attention operators, as cuBLASLt's products with partita's kernels between
// them. cost_model/attention_blocks.h says how it is cut up. No kernel adds with atomics.
Prepared PrepareBlockedAttention(Device& device, const Call& call, bool raises_bias);

}  // namespace partita::cuda
