// The simulated driver and back end lie beside this program.
#include "runtime/cuda/loader.h"

#include <dlfcn.h>
#include <fmt/ranges.h>
#include <gmock/gmock.h>

#include <cctype>
#include <cstdlib>
#include <filesystem>

#include "graph/error.h"
#include "runtime/comm/local_world.h"
#include "runtime/cuda/placement.h"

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
  InstallDriver("9L");
  const CudaProbe probe = ProbeCuda();
  ASSERT_EQ(probe.gpus.size(), 2);
  EXPECT_EQ(probe.why_none, "");
  EXPECT_EQ(probe.gpus[0].name, "NVIDIA H100 80GB HBM3");
  EXPECT_EQ(probe.gpus[0].memory_bytes, int64_t{81559} << 20);
  EXPECT_EQ(probe.gpus[1].capability, 89);
  EXPECT_EQ(probe.gpus[1].multiprocessors, 142);
  EXPECT_NE(probe.gpus[0].uuid, probe.gpus[1].uuid);
}

// Each rank sees the GPUs of its letters. Those of one letter in both cases are parts of one card.
// The result has each rank's number for its GPU, with that GPU's count of ranks.
std::string Places(const std::vector<std::string>& visible) {
  std::vector<std::string> places(visible.size());
  RunLocalWorld(visible.size(), [&](World& world) {
    std::vector<GpuFacts> gpus;
    for (const char letter : visible[world.rank()])
      gpus.push_back({.uuid = {letter}, .bus = {static_cast<char>(std::tolower(letter))}});
    const GpuPlace place = PlaceOnGpus(world, gpus);
    places[world.rank()] =
        fmt::format("{}/{}{}", place.ordinal, place.sharers, place.through_host ? "h" : "");
  });
  return fmt::to_string(fmt::join(places, " "));
}

TEST(Placement, TellsGpusApartWhateverTheirNumbers) {
  EXPECT_EQ(Places({"abc", "abc", "abc"}), "0/1 1/1 2/1");
  EXPECT_EQ(Places({"a", "b", "c"}), "0/1 0/1 0/1");
  EXPECT_EQ(Places({"ab", "a"}), "1/1 0/1");
  EXPECT_EQ(Places({"ab", "ba"}), "0/1 0/1");
  EXPECT_EQ(Places({"ab", "ab", "ab"}), "0/2h 1/1h 0/2h");
  EXPECT_EQ(Places({"a", "A"}), "0/1h 0/1h");
}

TEST(Loader, SaysWhyThereIsNoGpu) {
  InstallDriver("");
  EXPECT_TRUE(ProbeCuda().gpus.empty());
  EXPECT_THAT([] { MakeCudaBackend(); }, ThrowsMessage<InputError>(AllOf(
                                             HasSubstr("sees no GPU"), HasSubstr("`device=cpu`"))));
}

TEST(Loader, RefusesAGpuThatIsTooOld) {
  InstallDriver("87");
  EXPECT_TRUE(ProbeCuda().gpus.empty());
  EXPECT_THAT(ProbeCuda().why_none, HasSubstr("GPU 1 (Tesla V100-SXM2-32GB) is older than"));
}

TEST(Loader, LoadsTheBackEndAndCatchesItsErrors) {
  InstallDriver("ssss");
  const auto backend = MakeCudaBackend({.ordinal = 2});
  EXPECT_STREQ(std::getenv("NCCL_LAUNCH_ORDER_IMPLICIT"), "1");
  EXPECT_EQ(backend->Description(), "GPU 2, simulated");
  EXPECT_THAT([&] { backend->Prepare({.op = "Unknown"}); },
              ThrowsMessage<InputError>(HasSubstr("no kernel for Unknown")));
}

}  // namespace
}  // namespace partita
