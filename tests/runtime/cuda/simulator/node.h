#pragma once

// The simulated machine. Its GPUs' memory is the host's, and their kernels run as they are queued.

#include <cstdint>
#include <functional>
#include <memory>
#include <set>
#include <vector>

#include "runtime/comm/world.h"

struct CUgraph_st;

// A stream, and so an event, holds only the traffic that has started on it, and its capture.
struct CUstream_st {
  std::vector<std::shared_ptr<partita::Request>> traffic;
  std::shared_ptr<CUgraph_st> capture;
  std::set<size_t> follows;  // The last of the capture's work on each branch that it has joined.
};

namespace partita::simulator {

inline constexpr int kGpus = 4;
inline constexpr int64_t kGpuBytes = int64_t{1} << 30;

// Does the work now, or at each launch of the graph if the stream is being captured.
void Enqueue(CUstream_st* stream, std::function<void()> work);
// Moves the calling thread's clock for events on, without waiting.
void LetTimePass(double seconds);
// How many graphs the calling thread has launched.
int GraphLaunches();

// The simulated NCCL carries the calling thread's traffic over this world.
void UseWorld(World& world);
// From now on it reports to the calling thread that a peer has failed.
void BreakLinks();
// With broken links, a GPU would then wait for ever unless all communicators have ended.
void WaitForAllKernels();
bool WouldHaveHung();

}  // namespace partita::simulator
