#pragma once

#include <cublasLt.h>
#include <cuda_runtime_api.h>
#include <cudnn_graph.h>

#include <chrono>
#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <thread>

#include "runtime/cuda/library_cache.h"
#include "runtime/cuda/owned.h"

namespace partita::cuda {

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
  // `timeout` bounds a wait for traffic.
  Device(int ordinal, std::chrono::duration<double> timeout);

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

  // Returns once `stream` is empty. Meanwhile it calls the watches, which throw if traffic has
  // failed, as a stream that waits for such traffic never empties.
  void Drain(cudaStream_t stream) const;
  void AddWatch(const void* owner, std::function<void()> watch);
  void RemoveWatch(const void* owner);

  // Freeing memory and aborting a communicator both wait for kernels, which after failed traffic
  // may never end. So from now on, the process ends with this message unless the device does soon.
  void GiveUp(const std::string& why) const;

 private:
  void Poll(cudaStream_t stream) const;

  mutable std::jthread deadline_;  // First, so that it ends last.
  int ordinal_;
  std::chrono::duration<double> timeout_;
  int multiprocessors_ = 1;
  Stream stream_;
  Owned<cublasLtHandle_t, cublasLtDestroy> blas_;
  Owned<cudnnHandle_t, cudnnDestroy> dnn_;
  LibraryCache cache_;  // It goes before the handles do.
  std::map<const void*, std::function<void()>> watches_;
};

}  // namespace partita::cuda
