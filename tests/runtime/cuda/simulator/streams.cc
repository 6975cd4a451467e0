// Streams, events and graphs, with the rules of stream capture.
#include <cuda_runtime_api.h>

#include <chrono>
#include <cstring>
#include <utility>
#include <vector>

#include "tests/runtime/cuda/simulator/node.h"

using Clock = std::chrono::steady_clock;

struct CUgraph_st {
  std::vector<std::function<void()>> work;
  cudaStream_t origin = nullptr;
  std::set<cudaStream_t> forks;
  std::set<size_t> loose_ends;  // Work that no later work follows.
};

struct CUgraphExec_st {
  std::vector<std::function<void()>> work;
};

struct CUevent_st {
  bool timed = false;
  std::shared_ptr<Clock::time_point> time = std::make_shared<Clock::time_point>();
  std::shared_ptr<CUgraph_st> capture;
  std::set<size_t> follows;
};

namespace {

using partita::simulator::Enqueue;
using partita::simulator::held_up;
using partita::simulator::would_have_hung;

thread_local int graph_launches = 0;
thread_local Clock::duration skipped_time = {};

void Run(const std::function<void()>& work) {
  if (!held_up) work();
}

// What only orders other work is no node of a graph.
void EnqueueOrder(cudaStream_t stream, std::function<void()> work) {
  if (stream->capture) return stream->capture->work.push_back(std::move(work));
  Run(work);
}

}  // namespace

void partita::simulator::Enqueue(cudaStream_t stream, std::function<void()> work) {
  if (stream->capture) {
    CUgraph_st& graph = *stream->capture;
    for (const size_t earlier : stream->follows) graph.loose_ends.erase(earlier);
    stream->follows = {graph.work.size()};
    graph.loose_ends.insert(graph.work.size());
  }
  EnqueueOrder(stream, std::move(work));
}

void partita::simulator::LetTimePass(double seconds) {
  skipped_time += std::chrono::round<Clock::duration>(std::chrono::duration<double>(seconds));
}

int partita::simulator::GraphLaunches() { return graph_launches; }

cudaError_t cudaMemcpyAsync(void* target, const void* source, size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t stream) {
  Enqueue(stream, [=] { std::memcpy(target, source, bytes); });
  return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void* target, int value, size_t bytes, cudaStream_t stream) {
  Enqueue(stream, [=] { std::memset(target, value, bytes); });
  return cudaSuccess;
}

cudaError_t cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t function, void* argument) {
  Enqueue(stream, [=] { function(argument); });
  return cudaSuccess;
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  *greatest = -1;
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned flags, int priority) {
  *stream = new CUstream_st;
  return cudaSuccess;
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  delete stream;
  return cudaSuccess;
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
  if (stream->capture) return cudaErrorStreamCaptureUnsupported;
  return held_up ? cudaErrorNotReady : cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  would_have_hung |= held_up;
  return cudaStreamQuery(stream);
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags) {
  if (stream->capture && stream->capture != event->capture) return cudaErrorStreamCaptureIsolation;
  if (event->capture) {
    if (event->capture->origin == nullptr) return cudaErrorCapturedEvent;
    stream->capture = event->capture;
    stream->capture->forks.insert(stream);
    stream->follows.insert(event->follows.begin(), event->follows.end());
  }
  return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags) {
  *event = new CUevent_st{.timed = (flags & cudaEventDisableTiming) == 0};
  return cudaSuccess;
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned flags) {
  const bool external = flags == cudaEventRecordExternal;
  if (external && !stream->capture) return cudaErrorIllegalState;
  event->capture = external ? nullptr : stream->capture;
  event->follows = stream->follows;
  EnqueueOrder(stream, [time = event->time] { *time = Clock::now() + skipped_time; });
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  return cudaEventRecordWithFlags(event, stream, cudaEventRecordDefault);
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  if (event->capture) return cudaErrorCapturedEvent;
  would_have_hung |= held_up;
  return cudaSuccess;
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  if (!start->timed || !end->timed) return cudaErrorInvalidResourceHandle;
  *milliseconds = std::chrono::duration<float, std::milli>(*end->time - *start->time).count();
  return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete event;
  return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode) {
  if (stream->capture) return cudaErrorIllegalState;
  stream->capture = std::make_shared<CUgraph_st>(CUgraph_st{.origin = stream, .forks = {stream}});
  return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  *status = stream->capture ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  const std::shared_ptr<CUgraph_st> capture = stream->capture;
  if (!capture || capture->origin != stream) return cudaErrorStreamCaptureUnmatched;
  for (const size_t last : stream->follows) capture->loose_ends.erase(last);
  capture->origin = nullptr;
  for (cudaStream_t fork : capture->forks) {
    fork->capture = nullptr;
    fork->follows.clear();
  }
  if (!capture->loose_ends.empty()) return cudaErrorStreamCaptureUnjoined;
  *graph = new CUgraph_st{std::move(capture->work)};
  return cudaSuccess;
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  delete graph;
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* ready, cudaGraph_t graph,
                                          unsigned long long flags) {
  *ready = new CUgraphExec_st{graph->work};
  return cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t graph, cudaStream_t stream) {
  ++graph_launches;
  for (const auto& work : graph->work) Run(work);
  return cudaSuccess;
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t graph) {
  delete graph;
  return cudaSuccess;
}
