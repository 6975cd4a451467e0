// The part of libcuda.so.1 that cuDNN needs to finish a kernel that it has compiled. It has no GPU,
// and accepts any code. The rest of the driver is generated, and fails.
#include <cuda.h>

CUresult cuDeviceGetCount(int* count) {
  *count = 0;
  return CUDA_SUCCESS;
}

CUresult cuLibraryLoadData(CUlibrary* library, const void*, CUjit_option*, void**, unsigned,
                           CUlibraryOption*, void**, unsigned) {
  *library = reinterpret_cast<CUlibrary>(library);
  return CUDA_SUCCESS;
}

CUresult cuLibraryGetKernel(CUkernel* kernel, CUlibrary, const char*) {
  *kernel = reinterpret_cast<CUkernel>(kernel);
  return CUDA_SUCCESS;
}
