#pragma once

#include "runtime/cuda/kernel_table.h"

namespace partita::cuda {

// MatMul and FusedMatMul, laid out as ProductLayout says.
Prepared PrepareMatMul(Device& device, const Call& call);

}  // namespace partita::cuda
