#pragma once

#include <functional>

#include "runtime/cuda/device.h"

namespace partita::cuda {

// Set to 0, it keeps steps from being captured. Set to 1, it lets them be across nodes too.
inline constexpr const char* kGraphsVariable = "PARTITA_CUDA_GRAPHS";

// What `work` queues on the kernels' stream, and on streams that fork from it and join it again,
// as a CUDA graph. The result launches it on that stream.
std::function<void()> CaptureGraph(const Device& device, const std::function<void()>& work);

}  // namespace partita::cuda
