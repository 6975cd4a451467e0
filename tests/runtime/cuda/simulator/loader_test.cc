// The simulated driver and back end lie beside this program.
#include "runtime/cuda/loader.h"

#include <dlfcn.h>
#include <gmock/gmock.h>

#include <cstdlib>
#include <filesystem>

#include "graph/error.h"

namespace partita {
namespace {

using ::testing::AllOf;
using ::testing::HasSubstr;
using ::testing::ThrowsMessage;

// Once it is loaded, its name no longer leads to the machine's own driver.
void InstallDriver(const char* gpus) {
  const auto folder = std::filesystem::read_symlink("/proc/self/exe").parent_path();
  ASSERT_NE(dlopen((folder / "libcuda.so.1").c_str(), RTLD_NOW), nullptr) << dlerror();
  setenv("SIMULATED_GPUS", gpus, 1);
}

TEST(Loader, ReportsTheGpus) {
  InstallDriver("98");
  const CudaProbe probe = ProbeCuda();
  EXPECT_EQ(probe.devices, 2);
  EXPECT_EQ(probe.why_none, "");
  EXPECT_EQ(probe.device_name, "model 9");
  EXPECT_EQ(probe.memory_bytes, int64_t{8} << 30);
}

TEST(Loader, SaysWhyThereIsNoGpu) {
  InstallDriver("");
  EXPECT_EQ(ProbeCuda().devices, 0);
  EXPECT_THAT(
      [] { MakeCudaBackend(0, 1); },
      ThrowsMessage<InputError>(AllOf(HasSubstr("sees no GPU"), HasSubstr("--device cpu"))));
}

TEST(Loader, RefusesAGpuThatIsTooOld) {
  InstallDriver("87");
  EXPECT_EQ(ProbeCuda().devices, 0);
  EXPECT_THAT(ProbeCuda().why_none, HasSubstr("GPU 1 (model 7) is older than"));
}

TEST(Loader, LoadsTheBackEndAndCatchesItsErrors) {
  InstallDriver("8888");
  const auto backend = MakeCudaBackend(2, 4);
  EXPECT_EQ(backend->Description(), "GPU 2, simulated");
  EXPECT_THAT([&] { backend->Prepare({.op = "Unknown"}); },
              ThrowsMessage<InputError>(HasSubstr("no kernel for Unknown")));
}

}  // namespace
}  // namespace partita
