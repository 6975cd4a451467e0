#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

namespace partita::cuda {

// Which of a switch's bodies serves a count, as in Backend::PrepareChoice.
struct SwitchRule {
  int64_t first = 0;
  int64_t grain = 1;
  unsigned bodies = 0;
};

// Only inside the graph that has the switch. `count` is in the GPU's memory.
void LaunchSetSwitch(cudaStream_t stream, cudaGraphConditionalHandle handle, const int64_t* count,
                     SwitchRule rule);

}  // namespace partita::cuda
