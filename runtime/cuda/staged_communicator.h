#pragma once

#include <memory>

#include "runtime/comm/communicator.h"
#include "runtime/cuda/device.h"

namespace partita::cuda {

// Traffic for ranks that share GPUs, which NCCL refuses: it is copied to host memory, travels over
// `group`, and is copied back in Wait.
std::unique_ptr<Communicator> MakeStagedCommunicator(const Device& device,
                                                     std::unique_ptr<Communicator> group);

}  // namespace partita::cuda
