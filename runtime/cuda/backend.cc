#include <algorithm>
#include <cstdlib>
#include <string_view>
#include <utility>
#include <vector>

#include "graph/error.h"
#include "io/byte_size.h"
#include "ops_info/fp8/description.h"
#include "ops_info/fused/parts.h"
#include "runtime/cuda/choice.h"
#include "runtime/cuda/device.h"
#include "runtime/cuda/entry.h"
#include "runtime/cuda/feed.h"
#include "runtime/cuda/fp8_product.h"
#include "runtime/cuda/generated/fp8_source.h"
#include "runtime/cuda/generated/generator.h"
#include "runtime/cuda/geometry.h"
#include "runtime/cuda/graph_capture.h"
#include "runtime/cuda/kernel_table.h"
#include "runtime/cuda/kernels/movement.h"
#include "runtime/cuda/kernels/status.h"
#include "runtime/cuda/nccl_network.h"
#include "runtime/cuda/pinned_memory.h"
#include "runtime/cuda/routed_experts.h"
#include "runtime/cuda/staged_communicator.h"
#include "runtime/cuda/stopwatch.h"
#include "runtime/cuda/tuned.h"
#include "runtime/from_parts.h"

namespace partita::cuda {
namespace {

class CudaKernel final : public Kernel {
 public:
  CudaKernel(const KernelQueue& queue, Prepared prepared, const OpTypes& types = {})
      : queue_(queue), prepared_(std::move(prepared)) {
    for (size_t i = 0; i < std::min(types.inputs.size(), std::size(typed_.in)); ++i)
      typed_.in[i].dtype = types.inputs[i].dtype;
    for (size_t i = 0; i < std::min(types.outputs.size(), std::size(typed_.out)); ++i)
      typed_.out[i].dtype = types.outputs[i].dtype;
  }

  int64_t WorkspaceBytes() const override { return prepared_.workspace_bytes; }

  void Run(std::span<const void* const> inputs, std::span<void* const> outputs,
           void* workspace) override {
    Operands operands = typed_;
    operands.stream = queue_.Use();
    operands.workspace = workspace;
    operands.all_in = inputs.data();
    operands.all_out = outputs.data();
    for (size_t i = 0; i < std::min(inputs.size(), std::size(operands.in)); ++i)
      operands.in[i].data = inputs[i];
    for (size_t i = 0; i < std::min(outputs.size(), std::size(operands.out)); ++i)
      operands.out[i].data = outputs[i];
    prepared_.run(operands);
  }

 private:
  const KernelQueue& queue_;
  Prepared prepared_;
  Operands typed_;
};

struct MemoryUse {
  int64_t free = 0;
  int64_t used = 0;
};

MemoryUse MemoryOf(const Device& device) {
  device.Use();
  size_t free = 0;
  size_t total = 0;
  Check(cudaMemGetInfo(&free, &total), "measuring memory");
  return {static_cast<int64_t>(free), static_cast<int64_t>(total - free)};
}

bool VariableIs(const char* name, std::string_view value) {
  const char* text = std::getenv(name);
  return text != nullptr && text == value;
}

class CudaBackend final : public Backend {
 public:
  explicit CudaBackend(const GpuPlace& place) : place_(place), device_(place.ordinal) {}

  std::string Description() const override {
    cudaDeviceProp properties = {};
    Check(cudaGetDeviceProperties(&properties, device_.ordinal()), "naming the GPU");
    return fmt::format("GPU {}, {}{}", device_.ordinal(), properties.name,
                       place_.through_host  ? ", with traffic through host memory"
                       : network_.expired() ? ""
                                            : ", with traffic through NCCL");
  }

  DeviceMemory Allocate(int64_t bytes) override {
    const std::string doing =
        fmt::format("allocating {} on GPU {}, which has {} free{}", FormatByteSize(bytes),
                    device_.ordinal(), FormatByteSize(MemoryOf(device_).free),
                    place_.sharers > 1 ? " for the ranks that share it" : "");
    void* data = nullptr;
    Check(cudaMalloc(&data, std::max<int64_t>(bytes, 1)), doing.c_str());
    allocated_ += bytes;
    DeviceMemory memory(static_cast<std::byte*>(data), [this, bytes](std::byte* block) {
      device_.Release({block, cudaFree});
      allocated_ -= bytes;
    });
    PeakBytes();
    return memory;
  }

  // The driver counts for the whole GPU, so ranks that share one count their own allocations.
  int64_t PeakBytes() override {
    peak_ = std::max(peak_, place_.sharers > 1 ? allocated_ : MemoryOf(device_).used);
    return peak_;
  }

  std::optional<int64_t> FreeBytes() override { return MemoryOf(device_).free; }

  std::unique_ptr<Kernel> Prepare(const Call& call) override {
    if (call.op == "Fused") return generator_.Prepare(GenerateSource(call));
    if (call.op == "Quantize" || call.op == "FusedQuantize")
      return generator_.Prepare(GenerateQuantize(call));
    if (call.op == "NormStatistics") return generator_.Prepare(GenerateNormStatistics(call));
    if (call.op == "Dequantize")
      return generator_.Prepare(GenerateDequantize(fp8::MatrixOf(call.attributes)));
    if (call.op == "Fp8MatMul" && Fp8PathOf(generator_.Capability()) != Fp8Path::kEmulated)
      return std::make_unique<CudaKernel>(queue_, PrepareFp8Product(device_, generator_, call),
                                          call);
    if (IsExpertsOperator(call.op))
      return std::make_unique<CudaKernel>(queue_, PrepareExperts(device_, generator_, call), call);
    if (std::optional<Prepared> tuned = PrepareTuned(device_, call))
      return std::make_unique<CudaKernel>(queue_, *std::move(tuned), call);
    if (HasParts(call.op) && !HasKernel(call.op)) return PrepareFromParts(*this, call);
    return std::make_unique<CudaKernel>(queue_, PrepareCall(device_, call), call);
  }

  std::unique_ptr<Kernel> PrepareCopy(const StridedCopy& copy, DType dtype) override {
    const auto run = [plan = PlanCopy(copy, dtype)](const Operands& operands) {
      LaunchCopy(operands.stream, plan, operands.in[0].data, operands.out[0].data);
    };
    return std::make_unique<CudaKernel>(queue_, Prepared{run});
  }

  std::unique_ptr<Kernel> PrepareFill(double value, DType dtype, int64_t count) override {
    const auto run = [=](const Operands& operands) {
      LaunchFill(operands.stream, value, {operands.out[0].data, dtype}, count);
    };
    return std::make_unique<CudaKernel>(queue_, Prepared{run});
  }

  std::unique_ptr<Kernel> PrepareChoice(std::vector<Kernel*> kernels, int64_t first,
                                        int64_t grain) override {
    return MakeSwitch(queue_, Backend::PrepareChoice(kernels, first, grain), kernels, first, grain);
  }

  void Upload(const void* host, void* device, int64_t bytes) override {
    device_.Copy(host, device, bytes);
  }

  void Download(const void* device, void* host, int64_t bytes) override {
    device_.Copy(device, host, bytes);
  }

  void Synchronize() override { device_.Drain(device_.Use()); }

  DeviceMemory AllocateOnHost(int64_t bytes) override { return pinned_.Allocate(bytes); }

  std::unique_ptr<Request> StartUpload(const void* host, void* device, int64_t bytes) override {
    return pinned_.StartUpload(host, device, bytes);
  }

  std::unique_ptr<Request> StartDownload(const void* device, void* host, int64_t bytes) override {
    return pinned_.StartDownload(device, host, bytes);
  }

  std::shared_ptr<Connections> Connect(World& world, std::span<const GroupUse> uses) override {
    if (place_.through_host || world.size() == 1) {
      std::shared_ptr<Connections> connections = Backend::Connect(world, uses);
      for (auto& [ranks, group] : connections->groups)
        group = MakeStagedCommunicator(device_, std::move(group));
      return connections;
    }
    std::shared_ptr<NcclNetwork> network = network_.lock();
    if (!network) network_ = network = std::make_shared<NcclNetwork>(device_, world);
    network->Extend(world, uses);
    return network;
  }

  std::unique_ptr<Feed> MakeFeed(std::span<const int64_t> part_bytes) override {
    if (part_bytes.empty()) return Backend::MakeFeed(part_bytes);
    return MakePinnedFeed(device_, part_bytes, Allocate(FeedBytes(part_bytes)));
  }

  std::unique_ptr<Stopwatch> MakeStopwatch() override { return MakeEventStopwatch(device_); }

  bool Records() const override { return true; }

  std::string RecordingObstacle() const override {
    if (VariableIs(kGraphsVariable, "0")) return fmt::format("{} is 0", kGraphsVariable);
    if (place_.through_host) return "traffic goes through host memory";
    // NCCL gives each such collective of a graph a node on the host, which it calls costly.
    if (!place_.crosses_nodes || VariableIs(kGraphsVariable, "1")) return "";
    return fmt::format("traffic crosses the network, and {} is not 1", kGraphsVariable);
  }

  std::function<void()> Record(const std::function<void()>& work) override {
    return CaptureGraph(device_, work);
  }

 private:
  const GpuPlace place_;
  Device device_;
  KernelQueue queue_{device_};
  PinnedMemory pinned_{device_};
  Generator generator_{device_.ordinal(), [this] { return queue_.Use(); }};
  std::weak_ptr<NcclNetwork> network_;
  int64_t allocated_ = 0;
  int64_t peak_ = 0;
};

// Within one major version of CUDA, any driver serves. 0 stands for none.
void CheckDriver() {
  int version = 0;
  Check(cudaDriverGetVersion(&version), "asking for the driver's version");
  if (version == 0 || version / 1000 >= CUDART_VERSION / 1000) return;
  throw InputError(
      "the NVIDIA driver supports CUDA {}.{}, but this build needs {}; install a newer driver, put "
      "NVIDIA's cuda-compat libraries on LD_LIBRARY_PATH, or pass `device=cpu`",
      version / 1000, version % 1000 / 10, CUDART_VERSION / 1000);
}

}  // namespace
}  // namespace partita::cuda

partita::Backend* PartitaMakeCudaBackend(const partita::GpuPlace& place) {
  partita::cuda::CheckDriver();
  return new partita::cuda::CudaBackend(place);
}

bool PartitaCudaHasKernel(const char* op) {
  const std::string_view name = op;
  return name == "Fused" || name == "Quantize" || name == "Dequantize" ||
         partita::cuda::IsExpertsOperator(op) || partita::HasParts(op) ||
         partita::cuda::HasKernel(op);
}
