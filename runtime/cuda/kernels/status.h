#pragma once

#include <cuda_runtime_api.h>

namespace partita::cuda {

// Throws std::runtime_error, with the remedy where one is known, unless `status` is success.
void Check(cudaError_t status, const char* doing);

}  // namespace partita::cuda
