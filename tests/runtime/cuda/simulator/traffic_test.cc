// The back end's traffic and its graphs, over the simulated NCCL. Each rank is a thread.
#include <gmock/gmock.h>
#include <unistd.h>

#include <cstdlib>
#include <stdexcept>

#include "runtime/comm/local_world.h"
#include "runtime/cuda/entry.h"
#include "runtime/cuda/watchdog.h"
#include "tests/runtime/cuda/device_traffic.h"
#include "tests/runtime/cuda/simulator/node.h"
#include "tests/runtime/cuda/step_checks.h"

namespace partita {
namespace {

using ::testing::HasSubstr;
using ::testing::ThrowsMessage;

std::unique_ptr<Backend> BackendOf(const World& world, GpuPlace place = {}) {
  place.ordinal = place.through_host ? 0 : world.rank();
  return std::unique_ptr<Backend>(PartitaMakeCudaBackend(place));
}

TEST(SimulatedTraffic, GoesThroughNccl) {
  for (const int size : {2, 3})
    RunLocalWorld(size, [](World& world) { CheckDeviceTraffic(*BackendOf(world), world); });
}

// All are on one GPU, so the simulated NCCL would refuse to connect.
TEST(SimulatedTraffic, GoesThroughTheHostWhereRanksShareGpus) {
  RunLocalWorld(3, [](World& world) {
    const auto backend = BackendOf(world, {.through_host = true});
    CheckDeviceTraffic(*backend, world);
    EXPECT_EQ(backend->Description(), "GPU 0, simulated, with traffic through host memory");
  });
}

TEST(SimulatedTraffic, GroupsShareCommunicatorsAndTakeNoMemoryOnceConnected) {
  setenv("NCCL_RUNTIME_CONNECT", "0", 1);  // As the loader does.
  RunLocalWorld(4, [](World& world) {
    const int rank = world.rank();
    const auto backend = BackendOf(world);
    const GroupUse row{{rank / 2 * 2, rank / 2 * 2 + 1}, {true, true}, {true, true}};
    const GroupUse column{{rank % 2, rank % 2 + 2}};
    const auto first = backend->Connect(world, std::vector{row, column, GroupUse{{0, 1, 2, 3}}});
    const auto second = backend->Connect(world, std::vector{column});
    EXPECT_EQ(simulator::Communicators(), 3);
    EXPECT_EQ(simulator::RootCommunicators(), 1);

    const DeviceMemory data = backend->Allocate(16);
    const auto free = backend->FreeBytes();
    const std::vector<int64_t> ones = {1, 1};
    first->groups.at(row.ranks)
        ->AllToAll(data.get(), ones, data.get() + 8, ones, DType::kFloat32)
        ->Wait();
    second->groups.at(column.ranks)
        ->AllReduce(data.get(), 1, DType::kFloat32, Reduction::kSum)
        ->Wait();
    EXPECT_EQ(backend->FreeBytes(), free);
  });
}

// With an empty `notice`, all steps but the first and the timed one must be launched as a graph.
void ExpectSteps(int size, StepExtra extra, const std::string& notice, const GpuPlace& place = {}) {
  RunLocalWorld(size, [&](World& world) {
    const int before = simulator::GraphLaunches();
    const std::string said = CheckSteps(*BackendOf(world, place), world, extra);
    EXPECT_THAT(said, HasSubstr(notice));
    EXPECT_EQ(said.empty(), notice.empty()) << said;
    EXPECT_EQ(simulator::GraphLaunches() - before, notice.empty() ? kCheckedSteps - 2 : 0);
  });
}

TEST(SimulatedSteps, AreReplayedAsAGraphWithTheirCollectivesAndMessages) {
  for (const int size : {1, 2, 3}) ExpectSteps(size, StepExtra::kNothing, "");
  ExpectSteps(3, StepExtra::kMessage, "");
}

TEST(SimulatedSteps, NoRankHasAGraphIfOneCannot) {
  ExpectSteps(3, StepExtra::kStore, "the host reads tensors");
  ExpectSteps(2, StepExtra::kNothing, "through host memory", {.through_host = true});
  ExpectSteps(2, StepExtra::kNothing, "crosses the network", {.crosses_nodes = true});
  setenv("PARTITA_CUDA_GRAPHS", "1", 1);
  ExpectSteps(2, StepExtra::kNothing, "", {.crosses_nodes = true});
  setenv("PARTITA_CUDA_GRAPHS", "0", 1);
  ExpectSteps(1, StepExtra::kNothing, "PARTITA_CUDA_GRAPHS is 0");
  unsetenv("PARTITA_CUDA_GRAPHS");
}

TEST(SimulatedSteps, AFailedCaptureNamesTheRemedy) {
  const auto backend = BackendOf(*MakeSoloWorld());
  EXPECT_THAT([&] { backend->Record([&] { backend->Synchronize(); }); },
              ThrowsMessage<std::runtime_error>(HasSubstr("set PARTITA_CUDA_GRAPHS=0")));
  EXPECT_NO_THROW(backend->Synchronize());
}

// Two all-reduces run, alone or as a graph. Then the links are cut, and they are launched again.
void ExpectFailure(bool reported, bool recorded, const std::string& message) {
  RunLocalWorld(2, [&](World& world) {
    const auto backend = BackendOf(world);
    world.set_timeout(std::chrono::seconds(reported ? 60 : 2));
    const auto step = [&] {
      const DeviceMemory data = backend->Allocate(8);
      const auto connections =
          backend->Connect(world, std::vector{GroupUse{{0, 1}}, GroupUse{{1, 0}}});
      // As validation's arena does, this ends while others still hold the communicators.
      const DeviceMemory more = backend->Allocate(8);
      std::function<void()> work = [&] {
        for (const int count : {1, 2})
          connections->groups.at({0, 1})
              ->AllReduce(data.get(), count, DType::kFloat32, Reduction::kSum)
              ->Wait();
      };
      if (recorded) work = backend->Record(work);
      work();
      simulator::CutLinks(reported);
      work();
      backend->Synchronize();
    };
    EXPECT_THAT(step, ThrowsMessage<std::runtime_error>(HasSubstr(message)));
    EXPECT_FALSE(simulator::would_have_hung);
    EXPECT_EQ(simulator::Communicators(), 0);
  });
}

TEST(SimulatedTraffic, AFailedPeerIsReportedAndTrafficAbortedBeforeMemoryIsFreed) {
  ExpectFailure(true, false, "NCCL failed while exchanging data among ranks 0 to 1: remote error");
}

TEST(SimulatedTraffic, TheTimeoutNamesTheCollectiveAlsoInAGraph) {
  for (const bool recorded : {false, true})
    ExpectFailure(false, recorded,
                  "waited 2 seconds for an all-reduce of 4 bytes among ranks 0 to 1");
}

TEST(Watchdog, EndsOnlyAProcessThatIsStuck) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  constexpr std::chrono::milliseconds kTimeout(10);
  int64_t mark = 0;
  const cuda::Watchdog idle(0, kTimeout, &mark);
  EXPECT_EXIT(cuda::Watchdog(3, kTimeout, &mark).During("connecting", [] { pause(); }),
              testing::ExitedWithCode(1), "partita: rank 3 waited 0.01 seconds while connecting");
  EXPECT_EQ(idle.failure(), "");
}

}  // namespace
}  // namespace partita
