#pragma once

#include <cstdint>

#include "runtime/cuda/kernels/operands.h"

namespace partita::cuda {

// BatchNorm's operands are [rows, channels].
struct ChannelsShape {
  int64_t rows = 0;
  int64_t channels = 0;
};

// For the three kernels that sum.
int64_t ChannelSumsWorkspaceBytes(ChannelsShape shape, DType dtype);

void LaunchBatchMoments(const Operands& operands, ChannelsShape shape);
void LaunchSquaredDeviation(const Operands& operands, ChannelsShape shape);
void LaunchBatchNormSums(const Operands& operands, ChannelsShape shape);
void LaunchBatchNorm(const Operands& operands, ChannelsShape shape, float epsilon);
void LaunchBatchNormGrad(const Operands& operands, ChannelsShape shape);

}  // namespace partita::cuda
