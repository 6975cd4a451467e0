#include "cost_model/device_manager.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "tests/support/refusal.h"

namespace partita {
namespace {

using ::testing::ElementsAre;

TEST(DeviceManager, DealsRanksToStagesInOrder) {
  const DeviceManager devices = DeviceManager::Divide({5, 3, 1, 0}, {2, 2});
  EXPECT_THAT(devices.stages()[0].ranks, ElementsAre(5, 3));
  EXPECT_THAT(devices.stages()[1].ranks, ElementsAre(1, 0));
  EXPECT_EQ(devices.PlaceOf(0)->stage, 1);
  EXPECT_EQ(devices.PlaceOf(0)->member, 1);
  EXPECT_FALSE(devices.PlaceOf(2));
}

TEST(DeviceManager, GivesTheGroupAlongEachAxis) {
  const DeviceManager devices({{RankRange(12), Mesh({2, 2, 3})}});
  EXPECT_THAT(devices.Group(5, 0), ElementsAre(5, 11));
  EXPECT_THAT(devices.Group(5, 1), ElementsAre(2, 5));
  EXPECT_THAT(devices.Group(5, 2), ElementsAre(3, 4, 5));
}

TEST(DeviceManager, RefusesStagesThatDoNotAddUp) {
  EXPECT_REFUSED(DeviceManager::Divide({0, 1, 2}, {2, 2}), "add up to 3 ranks");
  EXPECT_REFUSED(DeviceManager::Divide({0, 1, 1}, {2, 1}), "rank 1 is named twice");
  EXPECT_REFUSED(DeviceManager({{RankRange(4), Mesh({2, 3})}}), "cannot have a mesh of 2 x 3");
}

}  // namespace
}  // namespace partita
