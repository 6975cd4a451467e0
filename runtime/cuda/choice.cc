#include "runtime/cuda/choice.h"

#include <exception>
#include <span>
#include <utility>

#include "runtime/cuda/kernels/status.h"
#include "runtime/cuda/kernels/switch_value.h"

namespace partita::cuda {
namespace {

constexpr const char* kAddingSwitch = "adding a switch to a graph";

// Puts a switch node after what `stream` has captured, and returns its bodies, which the node owns.
std::span<cudaGraph_t> AddSwitch(cudaStream_t stream, cudaGraph_t graph, const int64_t* count,
                                 SwitchRule rule) {
  cudaGraphConditionalHandle handle = 0;
  Check(cudaGraphConditionalHandleCreate(&handle, graph), kAddingSwitch);
  LaunchSetSwitch(stream, handle, count, rule);

  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  const cudaGraphNode_t* before = nullptr;
  const cudaGraphEdgeData* edges = nullptr;
  size_t before_count = 0;
  Check(cudaStreamGetCaptureInfo(stream, &status, nullptr, nullptr, &before, &edges, &before_count),
        kAddingSwitch);
  // Its reserved bytes must be zero, which this gives them.
  cudaGraphNodeParams parameters = {cudaGraphNodeTypeConditional};
  parameters.conditional.handle = handle;
  parameters.conditional.type = cudaGraphCondTypeSwitch;
  parameters.conditional.size = rule.bodies;
  cudaGraphNode_t node = nullptr;
  Check(cudaGraphAddNode(&node, graph, before, edges, before_count, &parameters), kAddingSwitch);
  Check(cudaStreamUpdateCaptureDependencies(stream, &node, nullptr, 1,
                                            cudaStreamSetCaptureDependencies),
        kAddingSwitch);
  return {parameters.conditional.phGraph_out, rule.bodies};
}

class SwitchKernel final : public Kernel {
 public:
  SwitchKernel(KernelQueue& queue, std::unique_ptr<Kernel> on_host, std::vector<Kernel*> kernels,
               SwitchRule rule)
      : queue_(queue), on_host_(std::move(on_host)), kernels_(std::move(kernels)), rule_(rule) {}

  int64_t WorkspaceBytes() const override { return on_host_->WorkspaceBytes(); }

  void Run(std::span<const void* const> inputs, std::span<void* const> outputs,
           void* workspace) override {
    cudaStream_t stream = queue_.Use();
    cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
    cudaGraph_t graph = nullptr;
    Check(cudaStreamGetCaptureInfo(stream, &status, nullptr, &graph), kAddingSwitch);
    if (status == cudaStreamCaptureStatusNone) return on_host_->Run(inputs, outputs, workspace);

    const std::span<cudaGraph_t> bodies =
        AddSwitch(stream, graph, static_cast<const int64_t*>(inputs.back()), rule_);
    for (size_t i = 0; i < bodies.size(); ++i) {
      queue_.CaptureInto(bodies[i], [&] {
        kernels_[i]->Run(inputs.first(inputs.size() - 1), outputs, workspace);
      });
    }
  }

 private:
  KernelQueue& queue_;
  std::unique_ptr<Kernel> on_host_;
  std::vector<Kernel*> kernels_;
  SwitchRule rule_;
};

}  // namespace

cudaStream_t KernelQueue::Use() const {
  cudaStream_t own = device_.Use();
  return in_body_ ? for_bodies_.get() : own;
}

void KernelQueue::ExpectBodies() {
  device_.Use();
  if (!for_bodies_) for_bodies_ = MakeStream(/*urgent=*/false);
}

void KernelQueue::CaptureInto(cudaGraph_t body, const std::function<void()>& work) {
  cudaStream_t stream = for_bodies_.get();
  Check(cudaStreamBeginCaptureToGraph(stream, body, nullptr, nullptr, 0,
                                      cudaStreamCaptureModeThreadLocal),
        kAddingSwitch);
  const auto end = [&] {
    in_body_ = false;
    return cudaStreamEndCapture(stream, &body);
  };
  in_body_ = true;
  try {
    work();
  } catch (const std::exception&) {
    end();
    throw;
  }
  Check(end(), kAddingSwitch);
}

std::unique_ptr<Kernel> MakeSwitch(KernelQueue& queue, std::unique_ptr<Kernel> on_host,
                                   std::vector<Kernel*> kernels, int64_t first, int64_t grain) {
  queue.ExpectBodies();
  const SwitchRule rule{first, grain, static_cast<unsigned>(kernels.size())};
  return std::make_unique<SwitchKernel>(queue, std::move(on_host), std::move(kernels), rule);
}

}  // namespace partita::cuda
