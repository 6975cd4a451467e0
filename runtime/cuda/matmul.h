#pragma once

#include "runtime/cuda/kernel_table.h"
#include "runtime/cuda/kernels/product.h"

namespace partita::cuda {

Activation ActivationOf(const Attributes& attributes);

// MatMul and FusedMatMul, laid out as ProductLayout says.
Prepared PrepareMatMul(Device& device, const Call& call);

}  // namespace partita::cuda
