#pragma once

// A simulated GPU's memory is the host's, and it has one queue: all work runs as it is launched, so
// a launch of NCCL's blocks its thread until the peers have made theirs. That is the least that a
// real GPU promises, and what it does under CUDA_LAUNCH_BLOCKING=1. Each thread is a rank.

#include <cstdint>
#include <functional>
#include <memory>
#include <set>

#include "tests/runtime/cuda/simulator/machine.h"

struct CUgraph_st;

struct CUstream_st {
  std::shared_ptr<CUgraph_st> capture;
  std::set<size_t> follows;  // The last of the capture's work on each branch that it has joined.
};

namespace partita::simulator {

// Does the work now, or at each launch of the graph if the stream is being captured.
void Enqueue(CUstream_st* stream, std::function<void()> work);
// Moves the calling thread's clock for events on, without waiting.
void LetTimePass(double seconds);
// How many graphs the calling thread has launched.
int GraphLaunches();

Gpu CurrentGpu();
// Takes some of the GPU's memory, or with a negative count gives it back. False if it is not there.
bool TakeMemory(int64_t bytes);

// How many communicators the calling thread holds, and how many of them were not split off.
int Communicators();
int RootCommunicators();

// From now on the calling thread's traffic never ends, and holds up the GPU but not the host. With
// `reported`, NCCL also says that a peer has failed.
void CutLinks(bool reported);
// While the GPU is held up, nothing that is launched runs.
inline thread_local bool held_up = false;
// Whether the thread has made a call that would then never have returned.
inline thread_local bool would_have_hung = false;

}  // namespace partita::simulator
