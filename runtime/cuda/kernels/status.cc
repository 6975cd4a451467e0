#include "runtime/cuda/kernels/status.h"

#include <fmt/format.h>

#include <stdexcept>
#include <string>

namespace partita::cuda {
namespace {

std::string RemedyFor(cudaError_t status) {
  switch (status) {
    case cudaErrorInsufficientDriver:
    case cudaErrorCallRequiresNewerDriver:
    case cudaErrorUnsupportedPtxVersion:
      return fmt::format(
          "; install an NVIDIA driver that supports CUDA {}.{}, or pass `device=cpu`",
          CUDART_VERSION / 1000, CUDART_VERSION % 1000 / 10);
    case cudaErrorMemoryAllocation:
      return "; lower `batch` or `memory-limit`, use more GPUs, or end the GPU's other processes";
    case cudaErrorNoKernelImageForDevice: return "; use a GPU of compute capability 8.0 or later";
    case cudaErrorDevicesUnavailable:
      return "; the GPU serves one process at a time, so start at most one rank for each GPU";
    default: return "";
  }
}

}  // namespace

void Check(cudaError_t status, const char* doing) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // Or a library would later take the error for its own.
  throw std::runtime_error(fmt::format("CUDA failed while {}: {}{}", doing,
                                       cudaGetErrorString(status), RemedyFor(status)));
}

}  // namespace partita::cuda
