// Streams, events and graphs, with the rules of stream capture.
#include <cuda_runtime_api.h>

#include <algorithm>
#include <chrono>
#include <cstring>
#include <map>
#include <optional>
#include <utility>
#include <vector>

#include "tests/runtime/cuda/simulator/copy_engines.h"
#include "tests/runtime/cuda/simulator/node.h"

using Clock = std::chrono::steady_clock;

struct CUgraph_st {
  std::vector<std::function<void()>> work;
  cudaStream_t origin = nullptr;
  std::set<cudaStream_t> forks;
  std::set<size_t> loose_ends;  // Work that no later work follows.
  cudaGraph_t into = nullptr;   // The body of a switch that this capture fills.
};

// A place in a graph's work.
struct CUgraphNode_st {
  size_t work = 0;
};

struct CUgraphExec_st {
  std::vector<std::function<void()>> work;
};

struct CUevent_st {
  // The copies that its last record follows, which are known only once that has run.
  struct Copies {
    const CUstream_st* stream = nullptr;
    int64_t begun = 0;
  };

  std::shared_ptr<Copies> copies = std::make_shared<Copies>();
  int64_t kernels_followed = 0;
  bool timed = false;
  std::shared_ptr<Clock::time_point> time = std::make_shared<Clock::time_point>();
  std::shared_ptr<CUgraph_st> capture;
  std::set<size_t> follows;
};

namespace {

using partita::simulator::Enqueue;
using partita::simulator::FinishCopies;
using partita::simulator::held_up;
using partita::simulator::Pinning;
using partita::simulator::would_have_hung;

thread_local int graph_launches = 0;
// What cudaStreamGetCaptureInfo and cudaGraphAddNode last handed out.
thread_local std::vector<CUgraphNode_st> named_nodes;
thread_local std::vector<cudaGraphNode_t> named_handles;
thread_local CUgraphNode_st added_node;
// By handle. A switch uses its value up, so each launch must set it anew.
thread_local std::vector<std::optional<unsigned>> switch_values;
thread_local Clock::duration skipped_time = {};
// Counts the work on streams other than NCCL's urgent ones, and how much of it each stream follows.
thread_local int64_t kernels_launched = 0;
thread_local std::map<cudaStream_t, int64_t> kernels_followed;
thread_local std::set<cudaStream_t> urgent_streams;

void Run(const std::function<void()>& work) {
  if (!held_up) work();
}

// A switch's body may hold kernels and copies, but no events and no work of the host's.
bool IsInBody(cudaStream_t stream) { return stream->capture && stream->capture->into != nullptr; }

// What only orders other work is no node of a graph.
void EnqueueOrder(cudaStream_t stream, std::function<void()> work) {
  if (stream->capture) return stream->capture->work.push_back(std::move(work));
  Run(work);
}

void EnqueueNode(cudaStream_t stream, std::function<void()> work) {
  if (stream->capture) {
    CUgraph_st& graph = *stream->capture;
    for (const size_t earlier : stream->follows) graph.loose_ends.erase(earlier);
    stream->follows = {graph.work.size()};
    graph.loose_ends.insert(graph.work.size());
  }
  EnqueueOrder(stream, std::move(work));
}

}  // namespace

void partita::simulator::Enqueue(cudaStream_t stream, std::function<void()> work) {
  if (!IsInBody(stream) && !urgent_streams.contains(stream))
    kernels_followed[stream] = ++kernels_launched;
  EnqueueNode(stream, [stream, work = std::move(work)] {
    FinishCopies(stream);
    work();
  });
}

void partita::simulator::LetTimePass(double seconds) {
  skipped_time += std::chrono::round<Clock::duration>(std::chrono::duration<double>(seconds));
}

namespace partita::simulator {
void SetConditional(cudaGraphConditionalHandle handle, unsigned value) {
  switch_values.at(handle) = value;
}
}  // namespace partita::simulator

int partita::simulator::GraphLaunches() { return graph_launches; }

cudaError_t cudaMemcpyAsync(void* target, const void* source, size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t stream) {
  const Pinning pinning =
      std::max(partita::simulator::PinningOf(target), partita::simulator::PinningOf(source));
  if (pinning == Pinning::kAfterKernels && kernels_followed[stream] < kernels_launched)
    return cudaErrorIllegalState;
  if (pinning == Pinning::kNone) {
    Enqueue(stream, [=] { std::memcpy(target, source, bytes); });
  } else {
    EnqueueNode(stream, [=] { partita::simulator::BeginCopy(stream, target, source, bytes); });
  }
  return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void* target, int value, size_t bytes, cudaStream_t stream) {
  Enqueue(stream, [=] { std::memset(target, value, bytes); });
  return cudaSuccess;
}

cudaError_t cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t function, void* argument) {
  if (IsInBody(stream)) return cudaErrorInvalidValue;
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
  kernels_followed[*stream] = kernels_launched;  // Those of back ends that came before.
  if (priority < 0) urgent_streams.insert(*stream);
  return cudaSuccess;
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  FinishCopies(stream);
  kernels_followed.erase(stream);
  urgent_streams.erase(stream);
  delete stream;
  return cudaSuccess;
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
  if (stream->capture) return cudaErrorStreamCaptureUnsupported;
  if (held_up) return cudaErrorNotReady;
  FinishCopies(stream);
  return cudaSuccess;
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
  kernels_followed[stream] = std::max(kernels_followed[stream], event->kernels_followed);
  EnqueueOrder(stream, [copies = event->copies] { FinishCopies(copies->stream, copies->begun); });
  return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags) {
  *event = new CUevent_st{.timed = (flags & cudaEventDisableTiming) == 0};
  return cudaSuccess;
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned flags) {
  const bool external = flags == cudaEventRecordExternal;
  if (external && !stream->capture) return cudaErrorIllegalState;
  if (external && IsInBody(stream)) return cudaErrorInvalidValue;
  event->capture = external ? nullptr : stream->capture;
  event->follows = stream->follows;
  event->kernels_followed = kernels_followed[stream];
  event->copies = std::make_shared<CUevent_st::Copies>();
  EnqueueOrder(stream, [stream, time = event->time, copies = event->copies] {
    *time = Clock::now() + skipped_time;
    *copies = {stream, partita::simulator::CopiesBegun()};
  });
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  return cudaEventRecordWithFlags(event, stream, cudaEventRecordDefault);
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  if (event->capture) return cudaErrorCapturedEvent;
  would_have_hung |= held_up;
  FinishCopies(event->copies->stream, event->copies->begun);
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

cudaError_t cudaStreamBeginCaptureToGraph(cudaStream_t stream, cudaGraph_t graph,
                                          const cudaGraphNode_t* dependencies,
                                          const cudaGraphEdgeData* edges, size_t count,
                                          cudaStreamCaptureMode mode) {
  const cudaError_t status = cudaStreamBeginCapture(stream, mode);
  if (status == cudaSuccess) stream->capture->into = graph;
  return status;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status,
                                     unsigned long long* id, cudaGraph_t* graph,
                                     const cudaGraphNode_t** dependencies,
                                     const cudaGraphEdgeData** edges, size_t* count) {
  if (graph != nullptr) *graph = stream->capture.get();
  if (dependencies != nullptr) {
    named_nodes.clear();
    named_handles.clear();
    for (const size_t work : stream->follows) named_nodes.push_back({work});
    for (CUgraphNode_st& node : named_nodes) named_handles.push_back(&node);
    *dependencies = named_handles.data();
    *count = named_handles.size();
  }
  return cudaStreamIsCapturing(stream, status);
}

cudaError_t cudaStreamUpdateCaptureDependencies(cudaStream_t stream, cudaGraphNode_t* dependencies,
                                                const cudaGraphEdgeData* edges, size_t count,
                                                unsigned flags) {
  if (!stream->capture) return cudaErrorIllegalState;
  if (flags == cudaStreamSetCaptureDependencies) stream->follows.clear();
  for (size_t i = 0; i < count; ++i) stream->follows.insert(dependencies[i]->work);
  return cudaSuccess;
}

cudaError_t cudaGraphConditionalHandleCreate(cudaGraphConditionalHandle* handle, cudaGraph_t graph,
                                             unsigned default_value, unsigned flags) {
  if (graph == nullptr || flags != 0) return cudaErrorInvalidValue;
  *handle = switch_values.size();
  switch_values.emplace_back();
  return cudaSuccess;
}

// Only for a switch. A node that leaves earlier work, or itself, unfollowed fails the capture.
cudaError_t cudaGraphAddNode(cudaGraphNode_t* node, cudaGraph_t graph,
                             const cudaGraphNode_t* dependencies, const cudaGraphEdgeData* edges,
                             size_t count, cudaGraphNodeParams* parameters) {
  cudaConditionalNodeParams& own = parameters->conditional;
  if (parameters->type != cudaGraphNodeTypeConditional || own.type != cudaGraphCondTypeSwitch ||
      own.size == 0 || parameters->reserved2 != 0) {
    return cudaErrorInvalidValue;
  }
  const auto bodies = std::make_shared<std::vector<CUgraph_st>>(own.size);
  const auto handles = std::make_shared<std::vector<cudaGraph_t>>();
  for (CUgraph_st& body : *bodies) handles->push_back(&body);
  own.phGraph_out = handles->data();
  for (size_t i = 0; i < count; ++i) graph->loose_ends.erase(dependencies[i]->work);
  added_node = {graph->work.size()};
  *node = &added_node;
  graph->loose_ends.insert(added_node.work);
  graph->work.emplace_back([bodies, handles, handle = own.handle] {
    const unsigned value = std::exchange(switch_values.at(handle), std::nullopt).value();
    if (value >= handles->size()) return;
    for (const auto& work : (*bodies)[value].work) Run(work);
  });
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
  *graph = capture->into != nullptr ? capture->into : new CUgraph_st;
  (*graph)->work = std::move(capture->work);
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
