#include "runtime/cuda/graph_capture.h"

#include <fmt/format.h>

#include <memory>
#include <stdexcept>

#include "runtime/cuda/kernels/status.h"
#include "runtime/cuda/watchdog.h"

namespace partita::cuda {
namespace {

using CapturedGraph = Owned<cudaGraph_t, cudaGraphDestroy>;

CapturedGraph Capture(cudaStream_t stream, const std::function<void()>& work) {
  // In the global mode, a call of another thread, such as NCCL's own, could spoil the capture.
  Check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal), "starting a capture");
  cudaGraph_t graph = nullptr;
  try {
    work();
  } catch (const std::exception&) {
    if (cudaStreamEndCapture(stream, &graph) == cudaSuccess) cudaGraphDestroy(graph);
    throw;
  }
  Check(cudaStreamEndCapture(stream, &graph), "ending a capture");
  return CapturedGraph(graph);
}

}  // namespace

std::function<void()> CaptureGraph(const Device& device, const std::function<void()>& work) {
  cudaGraphExec_t handle = nullptr;
  Watchdog* const watchdog = device.watchdog();
  Watchdog::Waits traffic;
  const auto watched_work = [&] {
    if (watchdog == nullptr) return work();
    traffic = watchdog->Capture(work);
  };
  try {
    // The flag keeps the streams' priorities, so traffic does not queue behind kernels.
    Check(cudaGraphInstantiateWithFlags(&handle, Capture(device.Use(), watched_work).get(),
                                        cudaGraphInstantiateFlagUseNodePriority),
          "building a graph");
  } catch (const std::runtime_error& error) {
    throw std::runtime_error(
        fmt::format("the step cannot become a CUDA graph; set {}=0 to run without one. {}",
                    kGraphsVariable, error.what()));
  }
  const std::shared_ptr<CUgraphExec_st> graph(handle, cudaGraphExecDestroy);
  // The first launch uploads it. cudaGraphUpload crashes driver 580 on NCCL's graphs over a
  // network.
  return [&device, graph, watchdog, traffic] {
    if (watchdog != nullptr && !traffic->empty()) {
      device.Drain(device.Use());
      watchdog->Replay(traffic);
    }
    Check(cudaGraphLaunch(graph.get(), device.Use()), "launching a step");
  };
}

}  // namespace partita::cuda
