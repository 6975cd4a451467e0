#pragma once

#include <cstdint>
#include <memory>

#include "runtime/backend.h"
#include "runtime/cuda/device.h"

namespace partita::cuda {

// Host memory that the GPU's copy engines reach while kernels run. The device must outlive it.
class PinnedMemory {
 public:
  explicit PinnedMemory(const Device& device) : device_(device) {}

  // As Backend's AllocateOnHost, StartUpload and StartDownload. The copies may be captured.
  DeviceMemory Allocate(int64_t bytes);
  std::unique_ptr<Request> StartUpload(const void* host, void* device, int64_t bytes) const;
  std::unique_ptr<Request> StartDownload(const void* device, void* host, int64_t bytes) const;

 private:
  const Device& device_;
  // One for each direction, so that both run at once. They come with the first memory, as streams
  // share the GPU's few queues.
  Stream uploads_;
  Stream downloads_;
};

}  // namespace partita::cuda
