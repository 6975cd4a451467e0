// The part of libcuda.so.1 that the loader asks.
#include <cuda.h>

#include <cstdio>

#include "tests/runtime/cuda/simulator/machine.h"

using partita::simulator::VisibleGpus;

CUresult cuInit(unsigned flags) {
  return VisibleGpus().empty() ? CUDA_ERROR_NO_DEVICE : CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int* count) {
  *count = VisibleGpus().size();
  return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  *device = ordinal;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetName(char* name, int most, CUdevice device) {
  std::snprintf(name, most, "%s", VisibleGpus().at(device).name);
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetUuid(CUuuid* uuid, CUdevice device) {
  *uuid = {};
  uuid->bytes[sizeof(*uuid) - 1] = VisibleGpus().at(device).number;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetPCIBusId(char* id, int most, CUdevice device) {
  std::snprintf(id, most, "0000:%02x:00.0", VisibleGpus().at(device).number);
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  const partita::simulator::Gpu gpu = VisibleGpus().at(device);
  switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: *value = gpu.major; break;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: *value = gpu.minor; break;
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: *value = gpu.multiprocessors; break;
    default: return CUDA_ERROR_INVALID_VALUE;
  }
  return CUDA_SUCCESS;
}

CUresult cuDeviceTotalMem(size_t* bytes, CUdevice device) {
  *bytes = VisibleGpus().at(device).bytes();
  return CUDA_SUCCESS;
}
