#pragma once

#include "runtime/backend.h"
#include "runtime/comm/traffic_limits.h"

// What libpartita_cuda.so exports. It and the program come from one build, so C++ types and
// exceptions pass between them.
extern "C" {

// The caller owns the result.
partita::Backend* PartitaMakeCudaBackend(int local_rank, int local_size,
                                         const partita::TrafficLimits& limits = {});

// Needs no GPU.
bool PartitaCudaHasKernel(const char* op);
}
