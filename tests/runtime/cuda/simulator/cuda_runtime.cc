#include <cuda_runtime_api.h>
#include <malloc.h>

#include <atomic>
#include <cstdlib>
#include <cstring>

#include "tests/runtime/cuda/simulator/node.h"

struct CUevent_st : CUstream_st {};

namespace {

using partita::simulator::kGpuBytes;
using partita::simulator::kGpus;

std::atomic<size_t> used_bytes = 0;

cudaError_t Finish(const CUstream_st& stream) {
  for (const auto& request : stream.traffic) request->Wait();
  return cudaSuccess;
}

}  // namespace

cudaError_t cudaGetLastError() { return cudaSuccess; }

const char* cudaGetErrorString(cudaError_t error) {
  return error == cudaErrorMemoryAllocation ? "out of memory" : "simulated error";
}

cudaError_t cudaGetDeviceCount(int* count) {
  *count = kGpus;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  return device >= 0 && device < kGpus ? cudaSuccess : cudaErrorInvalidDevice;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  *properties = {.name = "simulated"};
  return cudaSuccess;
}

cudaError_t cudaMalloc(void** data, size_t bytes) {
  if (used_bytes + bytes > kGpuBytes) return cudaErrorMemoryAllocation;
  *data = memalign(256, bytes);
  used_bytes += malloc_usable_size(*data);
  return cudaSuccess;
}

cudaError_t cudaFree(void* data) {
  used_bytes -= malloc_usable_size(data);
  std::free(data);
  return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  *total = kGpuBytes;
  *free = kGpuBytes - used_bytes;
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* target, const void* source, size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t stream) {
  std::memcpy(target, source, bytes);
  return cudaSuccess;
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  *greatest = -1;
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned flags, int priority) {
  *stream = new CUstream_st;
  return cudaSuccess;
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  delete stream;
  return cudaSuccess;
}

cudaError_t cudaStreamQuery(cudaStream_t stream) { return Finish(*stream); }

cudaError_t cudaStreamSynchronize(cudaStream_t stream) { return Finish(*stream); }

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags) {
  return Finish(*event);
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags) {
  *event = new CUevent_st;
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  event->traffic = stream->traffic;
  return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete event;
  return cudaSuccess;
}
