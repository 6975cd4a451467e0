#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

#include "runtime/backend.h"
#include "runtime/cuda/device.h"

namespace partita::cuda {

// Where kernels are queued: on the device's stream, or else in the body of a graph's switch.
class KernelQueue {
 public:
  explicit KernelQueue(const Device& device) : device_(device) {}

  // As Device::Use.
  cudaStream_t Use() const;
  // Makes the stream for bodies. No capture may be under way.
  void ExpectBodies();
  // The kernels that `work` queues become the nodes of `body`.
  void CaptureInto(cudaGraph_t body, const std::function<void()>& work);

 private:
  const Device& device_;
  Stream for_bodies_;
  bool in_body_ = false;
};

// Backend::PrepareChoice. cuBLASLt takes its sizes from the host, so a graph holds each of the
// kernels as a body of a switch node, and the GPU chooses. Outside a graph, `on_host` runs.
std::unique_ptr<Kernel> MakeSwitch(KernelQueue& queue, std::unique_ptr<Kernel> on_host,
                                   std::vector<Kernel*> kernels, int64_t first, int64_t grain);

}  // namespace partita::cuda
