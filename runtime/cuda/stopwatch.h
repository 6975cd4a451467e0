#pragma once

#include <memory>

#include "runtime/backend.h"
#include "runtime/cuda/device.h"

namespace partita::cuda {

// Its marks are events on the kernels' stream. Only the first after a Read waits for the GPU.
std::unique_ptr<Stopwatch> MakeEventStopwatch(const Device& device);

}  // namespace partita::cuda
