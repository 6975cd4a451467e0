#pragma once

#include <cstdint>

#include "ops_info/call.h"

namespace partita {

inline constexpr int64_t kOperandAlignment = 256;
// The most that a reduction takes for the parts of its sums.
inline constexpr int64_t kReductionWorkspaceBytes = 2 << 20;

// What the algorithm of a product or a convolution may take for itself.
int64_t AlgorithmWorkspaceBytes(const Call& call);
// A bound on what cuDNN takes for any of the four attention operators.
int64_t DnnAttentionWorkspaceBytes(const Call& call);

// A bound on the whole workspace of a call of each family. The back end lays out its copies by the
// same code, and keeps to the same budgets.
int64_t ProductWorkspaceBytes(const Call& call);
int64_t ConvolutionWorkspaceBytes(const Call& call);
int64_t AttentionWorkspaceBytes(const Call& call);

}  // namespace partita
