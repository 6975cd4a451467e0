#pragma once

#include "runtime/cuda/kernel_table.h"

namespace partita::cuda {

// An operand whose letters are not in the order of a batch of matrices, plain or transposed, goes
// through the workspace.
Prepared PrepareMatMul(Device& device, const Call& call);

}  // namespace partita::cuda
