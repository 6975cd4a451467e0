#pragma once

// The simulated machine. Its GPUs' memory is the host's, and their kernels run as they are queued.

#include <cstdint>
#include <memory>
#include <vector>

#include "runtime/comm/world.h"

// A stream, and so an event, holds only the traffic that has started on it.
struct CUstream_st {
  std::vector<std::shared_ptr<partita::Request>> traffic;
};

namespace partita::simulator {

inline constexpr int kGpus = 4;
inline constexpr int64_t kGpuBytes = int64_t{1} << 30;

// The simulated NCCL carries the calling thread's traffic over this world.
void UseWorld(World& world);
// From now on it reports to the calling thread that a peer has failed.
void BreakLinks();

}  // namespace partita::simulator
