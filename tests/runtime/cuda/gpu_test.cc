// The real library, which lies beside this program. What needs a GPU is skipped without one.
#include <dlfcn.h>
#include <gmock/gmock.h>

#include <filesystem>
#include <stdexcept>

#include "ops_info/op_info.h"
#include "runtime/comm/local_world.h"
#include "runtime/cuda/entry.h"
#include "runtime/cuda/placement.h"
#include "tests/runtime/cuda/device_traffic.h"
#include "tests/runtime/cuda/step_checks.h"
#include "tests/runtime/kernel_conformance.h"
#include "tests/support/samples.h"

namespace partita {
namespace {

using ::testing::HasSubstr;
using ::testing::ThrowsMessage;

std::filesystem::path LibraryPath() {
  return std::filesystem::read_symlink("/proc/self/exe").replace_filename("libpartita_cuda.so");
}

// RTLD_NOW fails if any symbol is missing.
template <typename Function>
Function* LibraryFunction(const char* name) {
  void* library = dlopen(LibraryPath().c_str(), RTLD_NOW | RTLD_LOCAL);
  void* address = library == nullptr ? nullptr : dlsym(library, name);
  if (address == nullptr) throw std::runtime_error(dlerror());
  return reinterpret_cast<Function*>(address);
}

TEST(CudaLibrary, ProbingDoesNotLoadIt) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");  // A new process, in which nothing has loaded it.
  const auto loaded_by_probe = [] {
    ProbeCuda();
    return dlopen(LibraryPath().c_str(), RTLD_NOW | RTLD_NOLOAD) != nullptr;
  };
  EXPECT_EXIT(std::_Exit(loaded_by_probe() ? 1 : 0), testing::ExitedWithCode(0), "");
}

TEST(CudaLibrary, HasAKernelForEveryOperatorThatNeedsOne) {
  auto* has_kernel = LibraryFunction<decltype(PartitaCudaHasKernel)>("PartitaCudaHasKernel");
  ASSERT_FALSE(RegisteredOps().empty());
  for (const std::string& op : RegisteredOps()) {
    const OpInfo& info = InfoOf(op);
    const bool needs_one = !info.IsView() && !info.Moves(CallOf(op, info.Samples().at(0)));
    EXPECT_EQ(has_kernel(op.c_str()), needs_one) << op;
  }
}

TEST(CudaLibrary, AsksForADriverWhereThereIsNone) {
  if (dlopen("libcuda.so.1", RTLD_NOW) != nullptr) GTEST_SKIP() << "there is a driver here";
  EXPECT_THAT(ProbeCuda().why_none, HasSubstr("no NVIDIA driver"));
  auto* make = LibraryFunction<decltype(PartitaMakeCudaBackend)>("PartitaMakeCudaBackend");
  EXPECT_THAT([&] { make({}); },
              ThrowsMessage<std::runtime_error>(HasSubstr("install an NVIDIA driver")));
}

std::unique_ptr<Backend> GpuOrNull() {
  return ProbeCuda().gpus.empty() ? nullptr : MakeCudaBackend();
}

// Bazel's summary lists a skipped case as passed, so the case's name says which it was.
constexpr auto kOutcome = [](const auto&) -> std::string {
  return ProbeCuda().gpus.empty() ? "SKIPPED_without_a_GPU" : "OnTheGpu";
};

INSTANTIATE_TEST_SUITE_P(Gpu, KernelConformance, testing::Values(BackendFactory(GpuOrNull)),
                         kOutcome);

class Traffic : public testing::TestWithParam<bool> {};
INSTANTIATE_TEST_SUITE_P(Gpu, Traffic, testing::Values(true), kOutcome);

TEST_P(Traffic, RecordedStepsReadEachBatch) {
  if (ProbeCuda().gpus.empty()) GTEST_SKIP() << ProbeCuda().why_none;
  for (const int size : {1, 2}) {
    RunLocalWorld(size, [](World& world) {
      const std::string notice =
          CheckSteps(*MakeCudaBackend(PlaceOnGpus(world, ProbeCuda().gpus)), world);
      EXPECT_EQ(notice.empty(), world.size() <= std::ssize(ProbeCuda().gpus)) << notice;
    });
  }
}

// Through NCCL with two GPUs, and through the host with one.
TEST_P(Traffic, TwoRanksExchangeDeviceMemory) {
  if (ProbeCuda().gpus.empty()) GTEST_SKIP() << ProbeCuda().why_none;
  RunLocalWorld(2, [](World& world) {
    CheckDeviceTraffic(*MakeCudaBackend(PlaceOnGpus(world, ProbeCuda().gpus)), world);
  });
}

}  // namespace
}  // namespace partita
