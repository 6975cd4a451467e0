// Each test starts this program again under mpirun, where it runs one of the MpiRank cases.
#include "runtime/comm/mpi_world.h"

#include <gmock/gmock.h>
#include <mpi.h>
#include <sys/resource.h>

#include <algorithm>
#include <stdexcept>

#include "tests/runtime/comm/launch.h"
#include "tests/runtime/comm/traffic_checks.h"

namespace partita {
namespace {

using ::testing::HasSubstr;
using ::testing::ThrowsMessage;

int64_t PeakResidentBytes() {
  rusage usage{};
  getrusage(RUSAGE_SELF, &usage);
  return usage.ru_maxrss * 1024;
}

TEST(MpiRank, Traffic) {
  const auto world = JoinMpiWorld();
  EXPECT_EQ(world->size(), 4);
  EXPECT_EQ(world->local_size(), 4);
  EXPECT_EQ(world->local_rank(), world->rank());
  for (const int64_t count : {0, 1, 70001}) CheckTraffic(*world, count);
}

TEST(MpiWorld, CarriesUnevenAndEmptyParts) { EXPECT_EQ(LaunchMpiRanks(4, "Traffic"), 0); }

TEST(MpiRank, Chunks) { CheckTraffic(*JoinMpiWorld({.chunk_bytes = 1001}), 1201); }

TEST(MpiWorld, CollectivesOverTheChunkLimitAreRightAtEverySeam) {
  EXPECT_EQ(LaunchMpiRanks(3, "Chunks"), 0);
}

TEST(MpiRank, Networked) { CheckTraffic(*JoinMpiWorld({.networked = true}), 70001); }

TEST(MpiWorld, CarriesTrafficAsOverANetwork) { EXPECT_EQ(LaunchMpiRanks(3, "Networked"), 0); }

TEST(MpiRank, Memory) {
  const auto world = JoinMpiWorld();
  std::vector<float> data(32 << 20, 1);
  const int64_t before = PeakResidentBytes();
  world->Group({0, 1})
      ->AllReduce(data.data(), data.size(), DType::kFloat32, Reduction::kSum)
      ->Wait();
  EXPECT_LT(PeakResidentBytes() - before, 16 << 20);
  EXPECT_EQ(std::ranges::count(data, 2.0F), data.size());
}

TEST(MpiWorld, ALargeReductionTakesLittleMemory) { EXPECT_EQ(LaunchMpiRanks(2, "Memory"), 0); }

TEST(MpiRank, Abort) {
  const auto world = JoinMpiWorld();
  if (world->rank() == 1) world->Abort(3);
  world->Exchange("never answered");
}

TEST(MpiWorld, AbortEndsEveryRankWithItsStatus) { EXPECT_EQ(LaunchMpiRanks(2, "Abort"), 3); }

TEST(MpiRank, Timeout) {
  const auto world = JoinMpiWorld({.timeout = std::chrono::milliseconds(50)});
  if (world->rank() == 1) return;
  EXPECT_THAT([&] { world->Exchange("never answered"); },
              ThrowsMessage<std::runtime_error>(
                  HasSubstr("waited 0.05 seconds for an all-gather among ranks 0, 1")));
  world->Abort(testing::Test::HasFailure() ? 1 : 7);
}

TEST(MpiWorld, ASilentRankIsReportedAfterTheTimeout) { EXPECT_EQ(LaunchMpiRanks(2, "Timeout"), 7); }

TEST(MpiRank, Error) {
  const auto world = JoinMpiWorld();
  const auto group = world->Group({0, 1});
  int64_t value = 0;
  if (world->rank() == 1) {
    group->Send(&value, 8, 0)->Wait();
    return;
  }
  EXPECT_THAT([&] { group->Receive(&value, 4, 1)->Wait(); },
              ThrowsMessage<std::runtime_error>(HasSubstr("MPI_ERR_TRUNCATE")));
  world->Abort(testing::Test::HasFailure() ? 1 : 7);
}

TEST(MpiWorld, AnMpiErrorIsAnException) { EXPECT_EQ(LaunchMpiRanks(2, "Error"), 7); }

TEST(MpiWorld, WithoutALauncherIsOneRankAndNeverStartsMpi) {
  const auto world = JoinMpiWorld();
  EXPECT_EQ(world->size(), 1);
  CheckTraffic(*world, 5);
  int started = 1;
  MPI_Initialized(&started);
  EXPECT_EQ(started, 0);
}

}  // namespace
}  // namespace partita
