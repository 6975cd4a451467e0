// The part of libcuda.so.1 that the loader asks. SIMULATED_GPUS has a digit for each GPU, its
// compute capability, which is also its memory in GiB.
#include <cuda.h>

#include <cstdio>
#include <cstdlib>
#include <string_view>

namespace {

std::string_view Gpus() {
  const char* gpus = std::getenv("SIMULATED_GPUS");
  return gpus == nullptr ? "" : gpus;
}

}  // namespace

CUresult cuInit(unsigned flags) { return Gpus().empty() ? CUDA_ERROR_NO_DEVICE : CUDA_SUCCESS; }

CUresult cuDeviceGetCount(int* count) {
  *count = Gpus().size();
  return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  *device = ordinal;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetName(char* name, int most, CUdevice device) {
  std::snprintf(name, most, "model %c", Gpus()[device]);
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  if (attribute != CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) return CUDA_ERROR_INVALID_VALUE;
  *value = Gpus()[device] - '0';
  return CUDA_SUCCESS;
}

CUresult cuDeviceTotalMem(size_t* bytes, CUdevice device) {
  *bytes = static_cast<size_t>(Gpus()[device] - '0') << 30;
  return CUDA_SUCCESS;
}
