#pragma once

// The forms of attention that cuDNN lacks, in 16 bits, fused on the tensor cores: no score leaves
// the registers. It is FlashAttention-2's scheme (Dao, 2023), with a kernel of its own for dq in
// place of atomics.

#include "runtime/cuda/kernels/attention.h"

namespace partita::cuda {

// Heads are multiples of 8 and at most 128 wide. A bias gets no gradient.
void LaunchAttentionInTiles(const AttentionOperands& operands, const AttentionShape& shape);
// Its workspace has 16 bytes for each row of scores.
void LaunchAttentionGradInTiles(const AttentionOperands& operands, const AttentionShape& shape);

}  // namespace partita::cuda
