#include "runtime/cuda/generated/generator.h"

#include <algorithm>
#include <limits>
#include <vector>

#include "runtime/cuda/generated/compiler.h"
#include "runtime/cuda/kernels/status.h"

namespace partita::cuda {
namespace {

class GeneratedKernel final : public Kernel {
 public:
  GeneratedKernel(const std::function<cudaStream_t()>& use_device, cudaLibrary_t library,
                  const GeneratedSource& source)
      : use_device_(use_device), arguments_(source.arguments), sums_(source.sums) {
    const auto add = [&](const char* name, int64_t tasks) {
      Launch& launch = launches_.emplace_back();
      launch.blocks = std::min<int64_t>(tasks, std::numeric_limits<int>::max());
      Check(cudaLibraryGetKernel(&launch.kernel, library, name), "loading a fused kernel");
    };
    add(kFormulaKernel, arguments_.bands * arguments_.chunks);
    if (sums_ > 0) add(kFinishKernel, (arguments_.columns - 1) / kFinishedColumns + 1);
  }

  int64_t WorkspaceBytes() const override {
    return sums_ * arguments_.bands * arguments_.columns * sizeof(float);
  }

  void Run(std::span<const void* const> inputs, std::span<void* const> outputs,
           void* workspace) override {
    std::ranges::copy(inputs, arguments_.in);
    std::ranges::copy(outputs, arguments_.out);
    arguments_.partial_sums = static_cast<float*>(workspace);
    void* parameters[] = {&arguments_};
    cudaStream_t stream = use_device_();
    for (const auto [kernel, blocks] : launches_) {
      // A launch copies its parameters, also into a graph that is being captured.
      Check(cudaLaunchKernel(kernel, blocks, kGeneratedThreads, parameters, 0, stream),
            "launching a fused kernel");
    }
  }

 private:
  struct Launch {
    cudaKernel_t kernel = nullptr;
    unsigned blocks = 1;
  };

  const std::function<cudaStream_t()>& use_device_;
  GeneratedArguments arguments_;
  int sums_;
  std::vector<Launch> launches_;
};

}  // namespace

std::unique_ptr<Kernel> Generator::Prepare(const GeneratedSource& source) {
  use_device_();
  return std::make_unique<GeneratedKernel>(use_device_, LibraryOf(source.text), source);
}

int Generator::Capability() const {
  cudaDeviceProp properties = {};
  Check(cudaGetDeviceProperties(&properties, ordinal_), "naming the GPU");
  return 10 * properties.major + properties.minor;
}

cudaLibrary_t Generator::LibraryOf(const std::string& source) {
  Library& library = libraries_[source];
  if (library.loaded == nullptr) {
    library.binary = CompileKernelsCached(source, Capability(), KernelCacheFolder());
    cudaLibrary_t loaded = nullptr;
    Check(cudaLibraryLoadData(&loaded, library.binary.data(), nullptr, nullptr, 0, nullptr, nullptr,
                              0),
          "loading a fused kernel");
    library.loaded.reset(loaded, cudaLibraryUnload);
  }
  return library.loaded.get();
}

}  // namespace partita::cuda
