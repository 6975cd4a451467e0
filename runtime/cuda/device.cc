#include "runtime/cuda/device.h"

#include <fmt/format.h>

#include <array>
#include <stdexcept>
#include <thread>
#include <utility>

#include "runtime/cuda/kernels/status.h"
#include "runtime/cuda/watchdog.h"

namespace partita::cuda {

Stream MakeStream(bool urgent) {
  int least = 0;
  int greatest = 0;
  Check(cudaDeviceGetStreamPriorityRange(&least, &greatest), "asking for stream priorities");
  cudaStream_t stream = nullptr;
  Check(cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, urgent ? greatest : least),
        "making a stream");
  return Stream(stream);
}

Event MakeEvent(bool timed) {
  cudaEvent_t event = nullptr;
  Check(cudaEventCreateWithFlags(&event, timed ? cudaEventDefault : cudaEventDisableTiming),
        "making an event");
  return Event(event);
}

Event RecordEvent(cudaStream_t stream) {
  Event event = MakeEvent(/*timed=*/false);
  Check(cudaEventRecord(event.get(), stream), "recording an event");
  return event;
}

void Check(cublasStatus_t status, const char* doing) {
  if (status == CUBLAS_STATUS_SUCCESS) return;
  if (status == CUBLAS_STATUS_ALLOC_FAILED) Check(cudaErrorMemoryAllocation, doing);
  throw std::runtime_error(
      fmt::format("cuBLASLt failed while {}: {}; set CUBLASLT_LOG_LEVEL=1 for details", doing,
                  cublasLtGetStatusString(status)));
}

void Check(cudnnStatus_t status, const char* doing) {
  if (status == CUDNN_STATUS_SUCCESS) return;
  if (status == CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED) {
    Check(cudaErrorMemoryAllocation, doing);
  }
  if (status == CUDNN_STATUS_SUBLIBRARY_LOADING_FAILED ||
      status == CUDNN_STATUS_SUBLIBRARY_VERSION_MISMATCH ||
      status == CUDNN_STATUS_NOT_SUPPORTED_SUBLIBRARY_UNAVAILABLE) {
    throw std::runtime_error(fmt::format(
        "cuDNN failed while {}: {}; put the folder of one whole cuDNN {} first on LD_LIBRARY_PATH",
        doing, cudnnGetErrorString(status), CUDNN_MAJOR));
  }
  std::array<char, 512> detail{};
  cudnnGetLastErrorString(detail.data(), detail.size());
  throw std::runtime_error(fmt::format("cuDNN failed while {}: {} {}", doing,
                                       cudnnGetErrorString(status), detail.data()));
}

Device::Device(int ordinal) : ordinal_(ordinal) {
  Use();
  stream_ = MakeStream(/*urgent=*/false);
  cudaDeviceProp properties = {};
  Check(cudaGetDeviceProperties(&properties, ordinal), "measuring the GPU");
  multiprocessors_ = properties.multiProcessorCount;
}

cudaStream_t Device::Use() const {
  Check(cudaSetDevice(ordinal_), "selecting the GPU");
  return stream_.get();
}

cublasLtHandle_t Device::Blas() {
  Use();
  if (!blas_) {
    cublasLtHandle_t handle = nullptr;
    Check(cublasLtCreate(&handle), "starting");
    blas_.reset(handle);
  }
  return blas_.get();
}

cudnnHandle_t Device::Dnn() {
  cudaStream_t stream = Use();
  if (!dnn_) {
    cudnnHandle_t handle = nullptr;
    Check(cudnnCreate(&handle), "starting");
    dnn_.reset(handle);
    Check(cudnnSetStream(handle, stream), "choosing its stream");
  }
  return dnn_.get();
}

void Device::Copy(const void* source, void* target, int64_t bytes) const {
  if (bytes == 0) return;
  cudaStream_t stream = Use();
  // A copy of pageable memory may block inside the driver, where nothing is watched.
  Drain(stream);
  Check(cudaMemcpyAsync(target, source, bytes, cudaMemcpyDefault, stream), "copying");
  Check(cudaStreamSynchronize(stream), "copying");
}

void Device::Drain(cudaStream_t stream) const {
  Use();
  if (watchdog_ == nullptr) return Check(cudaStreamSynchronize(stream), "running kernels");
  try {
    Poll(stream);
  } catch (const std::runtime_error& error) {
    watchdog_->Fail(error.what());
    throw;
  }
}

void Device::Poll(cudaStream_t stream) const {
  while (true) {
    const cudaError_t status = cudaStreamQuery(stream);
    if (status == cudaErrorNotReady) {
      cudaGetLastError();  // Or a library might later take that answer for an error of its own.
    } else {
      Check(status, "running kernels");
    }
    check_traffic_();
    if (const std::string failure = watchdog_->failure(); !failure.empty())
      throw std::runtime_error(failure);
    if (status == cudaSuccess) return;
    std::this_thread::yield();
  }
}

void Device::Watch(Watchdog* watchdog, std::function<void()> check_traffic) {
  watchdog_ = watchdog;
  check_traffic_ = std::move(check_traffic);
  held_back_.clear();
}

void Device::Release(std::shared_ptr<void> memory) const {
  if (watchdog_ != nullptr && !watchdog_->failure().empty())
    held_back_.push_back(std::move(memory));
}

}  // namespace partita::cuda
