#include "runtime/cuda/pinned_memory.h"

#include <fmt/format.h>

#include <algorithm>
#include <stdexcept>
#include <utility>

#include "io/byte_size.h"
#include "runtime/cuda/kernels/status.h"

namespace partita::cuda {
namespace {

constexpr const char* kDoing = "copying between the GPU and the host";

// Under capture, its two events become the edges that fork from the kernels and join them again.
class CopyRequest final : public Request {
 public:
  CopyRequest(const Device& device, cudaStream_t stream, const void* from, void* to, int64_t bytes,
              cudaMemcpyKind kind)
      : device_(device) {
    const Event ready = RecordEvent(device.Use());
    Check(cudaStreamWaitEvent(stream, ready.get()), kDoing);
    Check(cudaMemcpyAsync(to, from, bytes, kind, stream), kDoing);
    done_ = RecordEvent(stream);
  }

  // It holds back the kernels' stream, and not the host.
  void Wait() override { Check(cudaStreamWaitEvent(device_.Use(), done_.get()), kDoing); }

 private:
  const Device& device_;
  Event done_;
};

}  // namespace

DeviceMemory PinnedMemory::Allocate(int64_t bytes) {
  device_.Use();
  if (!uploads_) uploads_ = MakeStream(/*urgent=*/false);
  if (!downloads_) downloads_ = MakeStream(/*urgent=*/false);
  void* data = nullptr;
  const cudaError_t status =
      cudaHostAlloc(&data, std::max<int64_t>(bytes, 1), cudaHostAllocDefault);
  if (status == cudaErrorMemoryAllocation) {
    cudaGetLastError();  // Or a library would later take the error for its own.
    throw std::runtime_error(
        fmt::format("cannot pin {} of host memory for GPU {}; free some, use more nodes, or name "
                    "less in `offload`",
                    FormatByteSize(bytes), device_.ordinal()));
  }
  Check(status, "pinning host memory");
  return {static_cast<std::byte*>(data),
          [&device = device_](std::byte* block) { device.Release({block, cudaFreeHost}); }};
}

std::unique_ptr<Request> PinnedMemory::StartUpload(const void* host, void* device,
                                                   int64_t bytes) const {
  return std::make_unique<CopyRequest>(device_, uploads_.get(), host, device, bytes,
                                       cudaMemcpyHostToDevice);
}

std::unique_ptr<Request> PinnedMemory::StartDownload(const void* device, void* host,
                                                     int64_t bytes) const {
  return std::make_unique<CopyRequest>(device_, downloads_.get(), device, host, bytes,
                                       cudaMemcpyDeviceToHost);
}

}  // namespace partita::cuda
