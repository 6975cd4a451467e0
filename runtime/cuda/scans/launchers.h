#pragma once

#include <cstdint>

#include "ops_info/scan_description.h"
#include "ops_info/scan_gpu_layouts.h"
#include "runtime/cuda/kernels/operands.h"

namespace partita::cuda {

// Each runs the operator, or its gradient if `sizes.backward`. The workspace is as its layout says.
void LaunchCausalConv(const Operands& operands, const CausalConvDescription& sizes);
void LaunchLinearAttention(const Operands& operands, const LinearAttentionDescription& sizes);
void LaunchSelectiveScan(const Operands& operands, const SelectiveScanDescription& sizes);

// Arrays of [rows, columns], one after another.
struct FloatParts {
  const float* data = nullptr;
  int64_t count = 0;
  int64_t rows = 0;
  int64_t columns = 1;
};

// Writes their sum, transposed, adding them in their order.
void LaunchSumOfParts(cudaStream_t stream, const FloatParts& parts, Out sum);

}  // namespace partita::cuda
