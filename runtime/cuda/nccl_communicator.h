#pragma once

#include <memory>

#include "runtime/comm/communicator.h"
#include "runtime/cuda/device.h"

namespace partita::cuda {

// Every member of `group`, which is for host memory, calls this together, each with its own GPU.
//
// A NCCL send holds up its stream until it is received. So in a group of two, each direction has a
// channel to itself, and sends and receives may start in any order. In a larger group they take
// their turn among the collectives, and their order must be one that works with blocking sends.
std::unique_ptr<Communicator> MakeNcclCommunicator(Device& device, Communicator& group);

}  // namespace partita::cuda
