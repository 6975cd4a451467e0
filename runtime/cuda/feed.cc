#include "runtime/cuda/feed.h"

#include <cstring>
#include <stdexcept>
#include <utility>
#include <vector>

#include "graph/error.h"
#include "runtime/cuda/geometry.h"
#include "runtime/cuda/kernels/status.h"

namespace partita::cuda {
namespace {

constexpr const char* kDoing = "copying a batch to the GPU";

class PinnedFeed final : public Feed {
 public:
  PinnedFeed(const Device& device, std::span<const int64_t> part_bytes, DeviceMemory landing)
      : device_(device), landing_(std::move(landing)) {
    for (const int64_t bytes : part_bytes) {
      parts_.push_back({bytes_, bytes});
      bytes_ += Aligned(bytes);
    }
    device.Use();
    stream_ = MakeStream(/*urgent=*/false);
    taken_ = MakeEvent(/*timed=*/false);
    arrived_ = MakeEvent(/*timed=*/false);
    void* pinned = nullptr;
    const cudaError_t status = cudaMallocHost(&pinned, bytes_);
    if (status == cudaErrorMemoryAllocation) {
      throw std::runtime_error(fmt::format(
          "cannot pin {} bytes of host memory for a batch; lower `batch`, or free some", bytes_));
    }
    Check(status, kDoing);
    pinned_.reset(pinned);
    std::memset(pinned, 0, bytes_);
  }

  ~PinnedFeed() override { device_.Release(std::move(pinned_)); }

  void Put(size_t part, Array values) override {
    PARTITA_CHECK(values.bytes() == parts_[part].bytes);
    device_.Drain(stream_.get());  // The last batch may still be on its way.
    std::memcpy(static_cast<std::byte*>(pinned_.get()) + parts_[part].offset, values.data(),
                parts_[part].bytes);
  }

  void Send() override {
    cudaStream_t kernels = device_.Use();
    Check(cudaStreamWaitEvent(stream_.get(), taken_.get()), kDoing);
    Check(cudaMemcpyAsync(landing_.get(), pinned_.get(), bytes_, cudaMemcpyHostToDevice,
                          stream_.get()),
          kDoing);
    Check(cudaEventRecord(arrived_.get(), stream_.get()), kDoing);
    Check(cudaStreamWaitEvent(kernels, arrived_.get()), kDoing);
  }

  void Take(size_t part, void* device) override {
    cudaStream_t kernels = device_.Use();
    Check(cudaMemcpyAsync(device, landing_.get() + parts_[part].offset, parts_[part].bytes,
                          cudaMemcpyDeviceToDevice, kernels),
          kDoing);
    if (part + 1 < parts_.size()) return;
    // Only an external event is recorded anew by each launch of a graph.
    cudaStreamCaptureStatus capture = cudaStreamCaptureStatusNone;
    Check(cudaStreamIsCapturing(kernels, &capture), kDoing);
    Check(
        cudaEventRecordWithFlags(taken_.get(), kernels,
                                 capture == cudaStreamCaptureStatusNone ? cudaEventRecordDefault
                                                                        : cudaEventRecordExternal),
        kDoing);
  }

 private:
  struct Part {
    int64_t offset;
    int64_t bytes;
  };

  const Device& device_;
  std::vector<Part> parts_;
  int64_t bytes_ = 0;
  DeviceMemory landing_;
  Owned<void*, cudaFreeHost> pinned_;
  Stream stream_;
  Event taken_;
  Event arrived_;
};

}  // namespace

int64_t FeedBytes(std::span<const int64_t> part_bytes) {
  int64_t total = 0;
  for (const int64_t bytes : part_bytes) total += Aligned(bytes);
  return total;
}

std::unique_ptr<Feed> MakePinnedFeed(const Device& device, std::span<const int64_t> part_bytes,
                                     DeviceMemory landing) {
  return std::make_unique<PinnedFeed>(device, part_bytes, std::move(landing));
}

}  // namespace partita::cuda
