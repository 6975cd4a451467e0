#include "runtime/cuda/loader.h"

#include <dlfcn.h>
#include <fmt/ranges.h>
#include <link.h>

#include <array>
#include <cstdlib>
#include <filesystem>
#include <stdexcept>
#include <string_view>
#include <system_error>

#include "graph/error.h"
#include "runtime/cuda/entry.h"

namespace partita {
namespace {

// From the driver's interface, cuda.h, which a build without the toolkit does not have.
constexpr int kSuccess = 0;
constexpr int kErrorStubLibrary = 34;
constexpr int kErrorNoDevice = 100;
constexpr int kErrorSystemDriverMismatch = 803;
constexpr int kMultiprocessorCount = 16;
constexpr int kComputeCapabilityMajor = 75;
constexpr int kComputeCapabilityMinor = 76;

// The kernels are built for sm_80 and later.
constexpr int kOldestComputeCapability = 8;

// The machine has none, or hides all that it has.
struct NoGpu : std::runtime_error {
  using runtime_error::runtime_error;
};

constexpr const char* kSeesNoGpu = "the NVIDIA driver sees no GPU; check CUDA_VISIBLE_DEVICES";

template <typename Function>
Function* Symbol(void* library, const char* name) {
  void* address = dlsym(library, name);
  if (address == nullptr) throw std::runtime_error(dlerror());
  return reinterpret_cast<Function*>(address);
}

template <typename... Args>
void CallDriver(void* driver, const char* name, Args... args) {
  const int status = Symbol<int(Args...)>(driver, name)(args...);
  if (status == kSuccess) return;
  if (status == kErrorNoDevice) throw NoGpu(kSeesNoGpu);
  if (status == kErrorStubLibrary) {
    throw std::runtime_error(
        "libcuda.so.1 is the toolkit's stub; take the folder stubs off LD_LIBRARY_PATH");
  }
  if (status == kErrorSystemDriverMismatch) {
    throw std::runtime_error(
        "libcuda.so.1 does not match the kernel's NVIDIA module; reboot if the driver was updated");
  }
  throw std::runtime_error(fmt::format(
      "the NVIDIA driver answered {} with error {}; see whether nvidia-smi works", name, status));
}

// The program, or libpartita.so.
std::filesystem::path OwnFile() {
  Dl_info info{};
  link_map* object = nullptr;
  PARTITA_CHECK(dladdr1(kSeesNoGpu, &info, reinterpret_cast<void**>(&object), RTLD_DL_LINKMAP) !=
                0);
  return std::filesystem::canonical(*object->l_name == '\0' ? "/proc/self/exe" : object->l_name);
}

std::filesystem::path FindLibrary() {
  const auto folder = OwnFile().parent_path();
  for (const auto& place : {folder, folder.parent_path() / "lib"}) {
    std::error_code ignored;
    if (auto path = place / "libpartita_cuda.so"; std::filesystem::exists(path, ignored))
      return path;
  }
  throw std::runtime_error(fmt::format(
      "libpartita_cuda.so is not in {} or ../lib; build with CUDA_HOME naming a CUDA toolkit that "
      "has cuDNN and NCCL",
      folder.string()));
}

GpuFacts FactsOf(void* driver, int ordinal) {
  int device = 0;
  CallDriver(driver, "cuDeviceGet", &device, ordinal);
  const auto text = [&](const char* function) -> std::string {
    std::array<char, 256> buffer{};
    CallDriver(driver, function, buffer.data(), static_cast<int>(buffer.size()) - 1, device);
    return buffer.data();
  };
  const auto attribute = [&](int which) {
    int value = 0;
    CallDriver(driver, "cuDeviceGetAttribute", &value, which, device);
    return value;
  };
  std::array<unsigned char, 16> uuid{};
  size_t bytes = 0;
  CallDriver(driver, "cuDeviceGetUuid_v2", uuid.data(), device);
  CallDriver(driver, "cuDeviceTotalMem_v2", &bytes, device);
  return {
      .name = text("cuDeviceGetName"),
      .uuid = fmt::format("{:02x}", fmt::join(uuid, "")),
      .bus = text("cuDeviceGetPCIBusId"),
      .capability = 10 * attribute(kComputeCapabilityMajor) + attribute(kComputeCapabilityMinor),
      .multiprocessors = attribute(kMultiprocessorCount),
      .memory_bytes = static_cast<int64_t>(bytes)};
}

// Throws with the reason if there is nothing to use.
CudaProbe AskDriver() {
  // Never closed: the driver does not support being unloaded.
  void* driver = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
  if (driver == nullptr) {
    throw NoGpu("no NVIDIA driver (libcuda.so.1) was found; install one to use a GPU");
  }
  CallDriver(driver, "cuInit", 0U);
  int count = 0;
  CallDriver(driver, "cuDeviceGetCount", &count);
  if (count == 0) throw NoGpu(kSeesNoGpu);
  CudaProbe probe;
  for (int ordinal = 0; ordinal < count; ++ordinal) {
    const GpuFacts& gpu = probe.gpus.emplace_back(FactsOf(driver, ordinal));
    if (gpu.capability < 10 * kOldestComputeCapability) {
      throw std::runtime_error(
          fmt::format("GPU {} ({}) is older than compute capability {}.0; hide it with "
                      "CUDA_VISIBLE_DEVICES",
                      ordinal, gpu.name, kOldestComputeCapability));
    }
  }
  return probe;
}

// What holds the library that the dynamic loader's message names.
std::string_view PackageFor(std::string_view message) {
  if (message.find("cudnn") != std::string_view::npos) return "cuDNN";
  return message.find("nccl") != std::string_view::npos ? "NCCL" : "the CUDA toolkit";
}

}  // namespace

CudaProbe ProbeCuda() {
  try {
    CudaProbe probe = AskDriver();
    FindLibrary();
    return probe;
  } catch (const NoGpu& error) {
    return {.why_none = error.what()};
  } catch (const std::exception& error) {
    return {.why_none = error.what(), .has_unusable = true};
  }
}

std::unique_ptr<Backend> MakeCudaBackend(const GpuPlace& place) {
  if (const CudaProbe probe = ProbeCuda(); probe.gpus.empty()) {
    throw InputError("cannot use CUDA: {}. Or pass `device=cpu`", probe.why_none);
  }
  // Otherwise a GPU, and above all a graph, may begin launches of different communicators in any
  // order, and NCCL links a group's members, and takes memory for that, in the middle of a step.
  setenv("NCCL_LAUNCH_ORDER_IMPLICIT", "1", /*replace=*/0);
  setenv("NCCL_RUNTIME_CONNECT", "0", /*replace=*/0);
  // Never closed: the back end's code lives in it.
  void* library = dlopen(FindLibrary().c_str(), RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) {
    const std::string why = dlerror();
    throw InputError(
        "cannot load the CUDA back end: {}. Install {} and put its libraries on LD_LIBRARY_PATH, "
        "or pass `device=cpu`",
        why, PackageFor(why));
  }
  auto* make = Symbol<decltype(PartitaMakeCudaBackend)>(library, "PartitaMakeCudaBackend");
  return std::unique_ptr<Backend>(make(place));
}

}  // namespace partita
