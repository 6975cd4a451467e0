#pragma once

#include <cublasLt.h>
#include <cuda_runtime_api.h>
#include <cudnn_graph.h>

#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

#include "runtime/cuda/library_cache.h"
#include "runtime/cuda/owned.h"

namespace partita::cuda {

class Watchdog;

using Stream = Owned<cudaStream_t, cudaStreamDestroy>;
using Event = Owned<cudaEvent_t, cudaEventDestroy>;

// These are for the calling thread's current GPU. An urgent stream's kernels start first.
Stream MakeStream(bool urgent);
Event MakeEvent(bool timed);
// What `stream` holds now.
Event RecordEvent(cudaStream_t stream);

// Throw std::runtime_error unless `status` is success.
void Check(cublasStatus_t status, const char* doing);
void Check(cudnnStatus_t status, const char* doing);

// One GPU: the stream on which kernels run, and the libraries' handles.
class Device {
 public:
  explicit Device(int ordinal);

  int ordinal() const { return ordinal_; }
  int multiprocessors() const { return multiprocessors_; }

  // Makes this the calling thread's current GPU, and returns the kernels' stream.
  cudaStream_t Use() const;

  // Made on first use, as each takes time and memory.
  cublasLtHandle_t Blas();
  cudnnHandle_t Dnn();
  LibraryCache& cache() { return cache_; }

  // Between any two of host and device memory. Returns when the copy is done.
  void Copy(const void* source, void* target, int64_t bytes) const;

  // Returns once `stream` is empty. It throws if traffic fails or times out meanwhile, as a stream
  // that waits for such traffic never empties.
  void Drain(cudaStream_t stream) const;
  // For as long as there is traffic through NCCL. `check_traffic` throws if that has failed.
  void Watch(Watchdog* watchdog, std::function<void()> check_traffic);
  Watchdog* watchdog() const { return watchdog_; }
  // Freeing memory waits for all kernels. So after failed traffic, this holds `memory` back until
  // the watch has ended, and with it the communicators.
  void Release(std::shared_ptr<void> memory) const;

 private:
  void Poll(cudaStream_t stream) const;

  int ordinal_;
  int multiprocessors_ = 1;
  Stream stream_;
  Owned<cublasLtHandle_t, cublasLtDestroy> blas_;
  Owned<cudnnHandle_t, cudnnDestroy> dnn_;
  LibraryCache cache_;  // It goes before the handles do.
  Watchdog* watchdog_ = nullptr;
  std::function<void()> check_traffic_;
  mutable std::vector<std::shared_ptr<void>> held_back_;
};

}  // namespace partita::cuda
