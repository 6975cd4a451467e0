#include <cuda_runtime_api.h>
#include <malloc.h>

#include <cstdlib>

#include "tests/runtime/cuda/simulator/copy_engines.h"
#include "tests/runtime/cuda/simulator/node.h"

using namespace partita::simulator;  // NOLINT(google-build-using-namespace)

namespace {

thread_local int current = 0;
thread_local int64_t own_bytes = 0;

int64_t FreeBytes() {
  const Gpu gpu = CurrentGpu();
  return gpu.bytes() - (gpu.context_mebibytes << 20) - own_bytes -
         std::stoll(Variable("SIMULATED_TAKEN_BYTES", "0"));
}

}  // namespace

Gpu partita::simulator::CurrentGpu() { return VisibleGpus().at(current); }

bool partita::simulator::TakeMemory(int64_t bytes) {
  if (bytes > 0 && bytes > FreeBytes()) return false;
  own_bytes += bytes;
  return true;
}

cudaError_t cudaGetLastError() { return cudaSuccess; }

const char* cudaGetErrorString(cudaError_t error) {
  return error == cudaErrorMemoryAllocation ? "out of memory" : "simulated error";
}

cudaError_t cudaGetDeviceCount(int* count) {
  *count = VisibleGpus().size();
  return cudaSuccess;
}

cudaError_t cudaDriverGetVersion(int* version) {
  *version = Variable("SIMULATED_OLD_DRIVER").empty() ? CUDART_VERSION : 11040;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  if (device != current && (device < 0 || device >= std::ssize(VisibleGpus())))
    return cudaErrorInvalidDevice;
  current = device;
  return cudaSuccess;
}

// Kernels size their grids by these multiprocessors, and each block takes the host's time.
cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  *properties = {};
  const Gpu gpu = VisibleGpus().at(device);
  std::string(gpu.name).copy(properties->name, sizeof(properties->name) - 1);
  properties->major = gpu.major;
  properties->minor = gpu.minor;
  properties->multiProcessorCount = 2;
  return cudaSuccess;
}

cudaError_t cudaMalloc(void** data, size_t bytes) {
  if (static_cast<int64_t>(bytes) > FreeBytes()) return cudaErrorMemoryAllocation;
  *data = memalign(256, bytes);
  own_bytes += malloc_usable_size(*data);
  return cudaSuccess;
}

cudaError_t cudaFree(void* data) {
  own_bytes -= malloc_usable_size(data);
  return cudaFreeHost(data);
}

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  *total = CurrentGpu().bytes();
  *free = FreeBytes();
  return cudaSuccess;
}

cudaError_t cudaMallocHost(void** data, size_t bytes) {
  *data = memalign(256, bytes);
  Pin(*data, bytes, Pinning::kPinned);
  return cudaSuccess;
}

cudaError_t cudaHostAlloc(void** data, size_t bytes, unsigned flags) {
  *data = memalign(256, bytes);
  if (*data == nullptr) return cudaErrorMemoryAllocation;
  Pin(*data, bytes, Pinning::kAfterKernels);
  return cudaSuccess;
}

// It waits for all kernels.
cudaError_t cudaFreeHost(void* data) {
  would_have_hung |= held_up;
  FinishAllCopies();
  Unpin(data);
  std::free(data);
  return cudaSuccess;
}
