#include "runtime/comm/local_world.h"

#include <gmock/gmock.h>

#include <latch>
#include <stdexcept>

#include "graph/error.h"
#include "tests/runtime/comm/traffic_checks.h"

namespace partita {
namespace {

using ::testing::AllOf;
using ::testing::HasSubstr;
using ::testing::ThrowsMessage;

TEST(LocalWorld, CarriesUnevenAndEmptyParts) {
  for (const int size : {1, 2, 3, 5}) {
    for (const int64_t count : {0, 1, 37}) {
      RunLocalWorld(size, [&](World& world) { CheckTraffic(world, count); });
    }
  }
}

TEST(LocalWorld, CarriesPartsOfManyPieces) {
  RunLocalWorld(3, [](World& world) { CheckTraffic(world, 70001); });
}

TEST(LocalWorld, CollectivesOverTheChunkLimitAreRightAtEverySeam) {
  RunLocalWorld(4, [](World& world) { CheckTraffic(world, 1201); }, {.chunk_bytes = 1001});
}

// The first rank calls nothing until the second has its result, which takes the first's part in
// many rounds.
TEST(LocalWorld, TrafficInTheBackgroundNeedsNoCallFromItsRank) {
  std::latch ended(1);
  const auto body = [&](World& world) {
    const auto group = world.Group({0, 1});
    std::vector<float> data(1000, 1);
    const auto request =
        group->AllReduce(data.data(), data.size(), DType::kFloat32, Reduction::kSum);
    if (world.rank() == 0) ended.wait();
    request->Wait();
    if (world.rank() == 1) ended.count_down();
    EXPECT_EQ(data, std::vector<float>(1000, 2));
  };
  RunLocalWorld(2, body,
                {.chunk_bytes = 256, .timeout = std::chrono::minutes(1), .networked = true});
}

TEST(LocalWorld, AnErrorReleasesTheOtherRanks) {
  const auto body = [](World& world) {
    const auto group = world.Group({0, 1, 2});
    std::vector<float> data(100000);
    const auto request =
        group->AllReduce(data.data(), data.size(), DType::kFloat32, Reduction::kSum);
    if (world.rank() == 1) throw InputError("bad row");
    request->Wait();
    world.Exchange("");
  };
  EXPECT_THAT([&] { RunLocalWorld(3, body); }, ThrowsMessage<InputError>("bad row"));
}

TEST(LocalWorld, ADeadlockIsAnError) {
  const auto body = [](World& world) {
    int value = 0;
    world.Group({0, 1})->Receive(&value, sizeof(value), 1 - world.rank())->Wait();
  };
  EXPECT_THAT([&] { RunLocalWorld(2, body); },
              ThrowsMessage<std::runtime_error>(
                  AllOf(HasSubstr("deadlock"), HasSubstr("a message from rank"))));
}

TEST(LocalWorld, WaitingForARankThatHasEndedIsAnError) {
  const auto body = [](World& world) {
    if (world.rank() != 2) world.Exchange("text");
  };
  EXPECT_THAT([&] { RunLocalWorld(3, body); },
              ThrowsMessage<std::runtime_error>(HasSubstr("an all-gather among ranks 0, 1, 2")));
}

TEST(LocalWorld, RanksThatDisagreeOnALengthAreTold) {
  const auto body = [](World& world) {
    int64_t value = 0;
    const auto group = world.Group({0, 1});
    (world.rank() == 0 ? group->Send(&value, 4, 1) : group->Receive(&value, 8, 0))->Wait();
  };
  EXPECT_THAT([&] { RunLocalWorld(2, body); },
              ThrowsMessage<std::runtime_error>(HasSubstr("sent 4 bytes where rank 1 expected 8")));
}

}  // namespace
}  // namespace partita
