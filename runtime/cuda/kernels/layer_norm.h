#pragma once

#include <cstdint>
#include <optional>

#include "runtime/cuda/kernels/operands.h"

namespace partita::cuda {

// Norms that read each operand once, as a team of threads holds a whole row in its registers.
struct HeldRows {
  // Nothing unless a row is whole packs, and at most 16 KiB.
  static std::optional<HeldRows> For(int64_t rows, int64_t width, DType dtype, int multiprocessors);

  int64_t GradWorkspaceBytes() const { return bands * 2 * width * sizeof(float); }

  int64_t rows = 0;
  int width = 0;
  int team_size = 1;
  int64_t bands = 1;  // The gradient's blocks, each with its own sums for the scale and the bias.
  float epsilon = 0;
  bool rms = false;
  bool adds = false;  // The operator is AddLayerNorm or its gradient.
};

void LaunchHeldLayerNorm(const Operands& operands, const HeldRows& rows);
void LaunchHeldLayerNormGrad(const Operands& operands, const HeldRows& rows);

}  // namespace partita::cuda
