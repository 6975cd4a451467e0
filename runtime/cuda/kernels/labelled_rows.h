#pragma once

#include <cstdint>

#include "runtime/cuda/kernels/operands.h"

namespace partita::cuda {

void LaunchLabelledRows(const Operands& operands, int64_t rows, int64_t places, int64_t ignored);

}  // namespace partita::cuda
