#pragma once

#include "program/gpu/fp8_layout.h"
#include "runtime/cuda/generated/generator.h"
#include "runtime/cuda/kernel_table.h"

namespace partita::cuda {

// For a GPU of this compute capability, such as 90.
Fp8Path Fp8PathOf(int capability);

// Fp8MatMul, on a GPU that need not emulate it. `device` and `generator` must outlive the result.
Prepared PrepareFp8Product(Device& device, Generator& generator, const Call& call);

}  // namespace partita::cuda
