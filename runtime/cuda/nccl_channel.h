#pragma once

#include <nccl.h>

#include <functional>
#include <memory>

#include "runtime/comm/communicator.h"
#include "runtime/cuda/device.h"

namespace partita::cuda {

// Throws std::runtime_error unless `status` is success.
void Check(ncclResult_t status, const char* doing);

// One NCCL communicator with a stream of its own, on which its traffic runs in order.
class NcclChannel {
 public:
  // Every member of `group`, which is for host memory, calls this together.
  NcclChannel(Device& device, Communicator& group);
  NcclChannel(const NcclChannel&) = delete;
  NcclChannel& operator=(const NcclChannel&) = delete;
  ~NcclChannel();

  // The NCCL calls that `calls` makes run as one, after the kernels queued so far.
  std::unique_ptr<Request> Start(const std::function<void(ncclComm_t, cudaStream_t)>& calls);

 private:
  Device& device_;
  Stream stream_;
  ncclComm_t comm_ = nullptr;
};

}  // namespace partita::cuda
