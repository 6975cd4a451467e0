#include <algorithm>
#include <latch>
#include <set>
#include <thread>

#include "tests/api/eager/fixture.h"

namespace partita::eager {
namespace {

using testing::Each;
using testing::ElementsAre;

class Migration : public EagerTest, public testing::WithParamInterface<bool> {};

TEST_P(Migration, TensorsOfEachThreadsDeviceComeToTheMainThreads) {
  constexpr int kTensors = 10;
  const bool at_once = GetParam();
  std::vector<std::vector<Tensor>> made(devices_.size());
  {
    std::latch all_started(at_once ? devices_.size() : 0);
    std::vector<std::jthread> threads;
    for (int i = 0; i < devices_.size(); ++i) {
      threads.emplace_back([&] {
        if (at_once) all_started.arrive_and_wait();
        const int device = std::ranges::find(devices_, CurrentDevice()) - devices_.begin();
        for (int index = 0; index < kTensors; ++index)
          made[device].push_back(Tensor::Filled({10}, device * 10 + index));
      });
      if (!at_once) threads.back().join();
    }
  }
  for (int device = 0; device < devices_.size(); ++device) {
    ASSERT_EQ(made[device].size(), kTensors);
    for (int index = 0; index < kTensors; ++index) {
      const Tensor& tensor = made[device][index];
      EXPECT_EQ(tensor.device().name(), devices_[device].name());
      EXPECT_NEAR(MeanOf(tensor), device * 10 + index, 1e-5);
      EXPECT_EQ(tensor.device().name(), devices_[0].name());
    }
    const PoolUsage memory = devices_[device].memory();
    EXPECT_EQ(memory.free_bytes == memory.reserve_bytes, device != 0);
  }
}

INSTANTIATE_TEST_SUITE_P(InTurnAndAtOnce, Migration, testing::Bool());

TEST_F(EagerTest, ThreadsPullSharedTensorsBackAndForthWhilePoolsCompact) {
  const Tensor ones = Tensor::Filled({100}, 1), twos = Tensor::Filled({100}, 2);
  const Tensor uniform = Tensor::Filled({100}, 0);
  std::vector<std::jthread> threads;
  for (int t = 0; t < 2 * devices_.size(); ++t) {
    threads.emplace_back([&, t] {
      for (int i = 0; i < 100; ++i) {
        const Tensor sum =
            t % 2 == 0 ? Apply("Add", {ones, twos}) : Apply("Add", {twos, ones.Rows(3, 1)});
        ASSERT_EQ(sum.device(), CurrentDevice());
        ASSERT_THAT(ValuesOf(sum), Each(3));
        uniform.Write(i % 2 == 0 ? sum : twos);
        const std::vector<double> seen = ValuesOf(Apply("Neg", {uniform}));
        ASSERT_THAT(seen, Each(seen[0]));
        if (i % 10 != 0) continue;
        const PinnedAddress pinned = twos.Pin();
        devices_[i % devices_.size()].Defragment();
      }
    });
  }
}

TEST_F(EagerTest, AScopeOrACallChangesTheCurrentDevice) {
  EXPECT_EQ(CurrentDevice(), devices_[0]);
  {
    const DeviceScope scope(devices_[2]);
    EXPECT_EQ(Tensor::Filled({1}, 0).device(), devices_[2]);
  }
  EXPECT_EQ(CurrentDevice(), devices_[0]);
  SetCurrentDevice(devices_[1]);
  EXPECT_EQ(Random({1}, 1).device(), devices_[1]);
  for (int i = 1; i <= devices_.size() + 1; ++i)
    std::jthread([&] { EXPECT_EQ(CurrentDevice(), devices_[i % devices_.size()]); }).join();
  EXPECT_REFUSED(const Devices second, "open already");
}

TEST(Devices, TensorsOutliveThem) {
  Tensor kept;
  {
    const Devices devices;
    kept = Tensor::Filled({2}, 5);
  }
  EXPECT_REFUSED(Tensor::Filled({2}, 1), "no device is open");
  const Devices devices;
  EXPECT_THAT(Apply("Neg", {kept}).ToArray().ToDoubles(), ElementsAre(-5, -5));
  EXPECT_EQ(kept.device(), devices[0]);
}

TEST_F(EagerTest, AWriteShowsInWhatSharesStorageAndNotInACopy) {
  const Tensor whole(Array::FromDoubles({3, 2}, {0, 1, 2, 3, 4, 5}, DType::kFloat32));
  const Tensor flat = whole.Reshaped({6}), row = whole.Rows(1, 1), copy = whole.Copy();
  const Tensor by_operator = Apply("Reshape", {whole}, {{"shape", Shape{2, 3}}});
  for (const Tensor& view : {flat, row, by_operator}) EXPECT_TRUE(view.SharesStorageWith(whole));
  EXPECT_FALSE(copy.SharesStorageWith(whole));

  row.Write(Array::FromInts({1, 2}, {7, 8}));
  EXPECT_THAT(ValuesOf(whole), ElementsAre(0, 1, 7, 8, 4, 5));
  EXPECT_THAT(ValuesOf(copy), ElementsAre(0, 1, 2, 3, 4, 5));

  row.MoveTo(devices_[1]);
  EXPECT_EQ(whole.device(), devices_[1]);
  EXPECT_EQ(copy.device(), devices_[0]);
  flat.Rows(1, 5).Write(flat.Rows(0, 5));
  EXPECT_THAT(ValuesOf(by_operator), ElementsAre(0, 0, 1, 7, 8, 4));
  EXPECT_THAT(ValuesOf(Apply("Neg", {row})), ElementsAre(-1, -7));
}

TEST_F(EagerTest, APinnedTensorKeepsItsAddressAndItsDevice) {
  const Device cpu = devices_[devices_.size() - 1];
  Tensor before = Random({1000}, 1, cpu);
  const Tensor tensor = Tensor::Filled({4}, 1, DType::kFloat32, cpu);
  PinnedAddress address = tensor.Rows(2, 2).Pin();
  before = {};
  cpu.Defragment();
  static_cast<float*>(address.get())[1] = 9;
  EXPECT_THAT(ValuesOf(Apply("Neg", {tensor})), ElementsAre(-1, -1, -1, -9));
  EXPECT_EQ(tensor.device(), cpu);
  EXPECT_REFUSED(tensor.MoveTo(devices_[0]), "pinned");
  address.reset();
  tensor.MoveTo(devices_[0]);
  EXPECT_EQ(tensor.device(), devices_[0]);
}

TEST_F(EagerTest, BadRequestsAreRefusedWithTheirCause) {
  const Tensor tensor = Random({2, 3}, 1);
  EXPECT_REFUSED(Tensor::Filled({-1}, 0), "no negative extent");
  EXPECT_REFUSED(Tensor::Filled({1 << 30, 0, 1 << 30}, 0), "2^52 elements");
  EXPECT_THROW(Tensor::Filled({1 << 30, 1 << 20}, 0), OutOfMemory);
  EXPECT_REFUSED(tensor.Reshaped({5}), "no view of shape [5]");
  EXPECT_REFUSED(tensor.Rows(1, 2), "no 2 rows from row 1");
  EXPECT_REFUSED(tensor.Write(Random({3, 2}, 1)), "cannot write float32[3,2]");
  EXPECT_REFUSED(Apply("Neg", {Tensor()}), "not been given a value");
  EXPECT_EQ(Tensor(Array(DType::kInt32, {2})).dtype(), DType::kInt64);
}

class Defragmentation : public EagerTest {
 protected:
  static constexpr int64_t kUnitFloats = 4096;
  static constexpr int64_t kUnit = kUnitFloats * sizeof(float);

  // Every second unit of a reserve of 100.5 is free, but for the one that the product takes.
  Defragmentation() {
    devices_[0].SetReserve(100.5 * kUnit);
    std::vector<Tensor> all;
    for (int i = 0; i < 100; ++i) all.push_back(Random({kUnitFloats}, i));
    for (int i = 1; i < 100; i += 2) live_.push_back(all[i]);
    all.clear();
    live_.push_back(Apply("Mul", {live_[0], live_[1]}));
    for (const Tensor& tensor : live_) before_.push_back(tensor.ToArray());
  }

  void ExpectAllUnchanged() const {
    for (size_t i = 0; i < live_.size(); ++i) EXPECT_TRUE(SameBits(live_[i], before_[i])) << i;
    for (int64_t i = 0; i < kUnitFloats; ++i)
      ASSERT_EQ(before_.back().values<float>()[i],
                before_[0].values<float>()[i] * before_[1].values<float>()[i]);
  }

  std::vector<Tensor> live_;
  std::vector<Array> before_;
};

TEST_F(Defragmentation, WithoutItTheErrorGivesTheBytes) {
  devices_[0].SetDefragmentation(false);
  try {
    Tensor::Filled({10 * kUnitFloats}, 1);
    FAIL() << "it found room";
  } catch (const OutOfMemory& error) {
    EXPECT_EQ(error.asked_bytes(), 10 * kUnit);
    EXPECT_EQ(error.usage().free_bytes, 49.5 * kUnit);
    EXPECT_EQ(error.usage().largest_hole_bytes, kUnit);
    EXPECT_THAT(error.what(), testing::HasSubstr("163840 bytes were asked for, 811008 of 1646592 "
                                                 "are free, and the largest hole has 16384"));
  }
  ExpectAllUnchanged();
}

TEST_F(Defragmentation, WithItTheRequestSucceedsAndNoBitChanges) {
  const Tensor view = live_[40].Rows(5, 7);
  const Array viewed = view.ToArray();
  EXPECT_THAT(ValuesOf(Tensor::Filled({10 * kUnitFloats}, 1)), Each(1));
  EXPECT_EQ(devices_[0].memory().compactions, 1);
  ExpectAllUnchanged();
  EXPECT_TRUE(SameBits(view, viewed));
}

TEST_F(Defragmentation, AnOperatorsOwnOutputMayMoveItsInputs) {
  const Tensor joined = Apply("Concat", {live_[49], live_[20]}, {{"axis", 0}});
  EXPECT_EQ(devices_[0].memory().compactions, 1);
  EXPECT_TRUE(SameBits(joined.Rows(0, kUnitFloats), before_[49]));
  EXPECT_TRUE(SameBits(joined.Rows(kUnitFloats, kUnitFloats), before_[20]));
}

}  // namespace
}  // namespace partita::eager
