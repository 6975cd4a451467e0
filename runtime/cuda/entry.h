#pragma once

#include "runtime/backend.h"
#include "runtime/cuda/gpu_place.h"

// What libpartita_cuda.so exports. It and the program come from one build, so C++ types and
// exceptions pass between them.
extern "C" {

// The caller owns the result.
partita::Backend* PartitaMakeCudaBackend(const partita::GpuPlace& place);

// Needs no GPU.
bool PartitaCudaHasKernel(const char* op);
}
