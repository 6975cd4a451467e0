#include <cuda_runtime_api.h>
#include <malloc.h>

#include <atomic>
#include <cstdlib>
#include <cstring>

#include "tests/runtime/cuda/simulator/node.h"

namespace {

using partita::simulator::kGpuBytes;
using partita::simulator::kGpus;

std::atomic<size_t> used_bytes = 0;

}  // namespace

cudaError_t cudaGetLastError() { return cudaSuccess; }

const char* cudaGetErrorString(cudaError_t error) {
  return error == cudaErrorMemoryAllocation ? "out of memory" : "simulated error";
}

cudaError_t cudaGetDeviceCount(int* count) {
  const char* gpus = std::getenv("SIMULATED_GPUS");  // See driver.cc.
  *count = gpus == nullptr ? kGpus : std::strlen(gpus);
  return cudaSuccess;
}

cudaError_t cudaDriverGetVersion(int* version) {
  *version = std::getenv("SIMULATED_OLD_DRIVER") == nullptr ? CUDART_VERSION : 11040;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  return device >= 0 && device < kGpus ? cudaSuccess : cudaErrorInvalidDevice;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  *properties = {.name = "simulated"};
  properties->multiProcessorCount = 2;
  return cudaSuccess;
}

cudaError_t cudaMalloc(void** data, size_t bytes) {
  if (used_bytes + bytes > kGpuBytes) return cudaErrorMemoryAllocation;
  *data = memalign(256, bytes);
  used_bytes += malloc_usable_size(*data);
  return cudaSuccess;
}

cudaError_t cudaFree(void* data) {
  partita::simulator::WaitForAllKernels();
  used_bytes -= malloc_usable_size(data);
  std::free(data);
  return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  *total = kGpuBytes;
  *free = kGpuBytes - used_bytes;
  return cudaSuccess;
}

cudaError_t cudaMallocHost(void** data, size_t bytes) {
  *data = std::malloc(bytes);
  return cudaSuccess;
}

cudaError_t cudaFreeHost(void* data) {
  partita::simulator::WaitForAllKernels();
  std::free(data);
  return cudaSuccess;
}
