#include "runtime/shard_overlap.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <numeric>
#include <random>

#include "tests/support/arrays.h"

namespace partita {
namespace {

// Any span of each factor, in any way of factoring each dimension.
Shard RandomShard(const Shape& shape, std::mt19937& random) {
  Shard shard;
  for (int64_t rest : shape) {
    std::vector<Span>& spans = shard.dims.emplace_back();
    while (rest > 1) {
      const int64_t extent = 2 + random() % (rest - 1);
      if (rest % extent != 0) continue;
      const int64_t begin = random() % 2 * (random() % extent);
      const int64_t size = random() % 2 == 0 ? extent - begin : 1 + random() % (extent - begin);
      spans.push_back({extent, begin, size});
      rest /= extent;
    }
  }
  return shard;
}

TEST(ShardOverlap, CopiesWhatTwoShardsShareHoweverTheyAreFactored) {
  std::mt19937 random(1);
  for (const Shape& shape : {Shape{}, {1}, {24}, {12, 18}, {4, 1, 6}}) {
    std::vector<int64_t> places(NumElements(shape));
    std::iota(places.begin(), places.end(), 1);
    const Array whole = Array::FromInts(shape, places);
    for (int trial = 0; trial < 200; ++trial) {
      const Shard stored = RandomShard(shape, random), wanted = RandomShard(shape, random);
      const Array held = ExtractShard(whole, stored);
      const Array values(DType::kInt64, wanted.LocalShape());
      const int64_t count = CopyCommon(
          stored, [&](const Shard& box) { return ExtractShard(held, box); }, wanted, values);

      const Array only_held(DType::kInt64, shape);
      InsertShard(held, stored, only_held);
      const std::vector<int64_t> expected = ExtractShard(only_held, wanted).ToInts();
      ASSERT_EQ(values.ToInts(), expected);
      ASSERT_EQ(count, std::ssize(expected) - std::ranges::count(expected, 0));
    }
  }
}

TEST(ShardOverlap, ReadsOnlyWhatIsWantedAFewMegabytesAtATime) {
  const Shape shape = {3000, 2000};
  const Shard wanted{{{{3000, 0, 3000}}, {{2000, 1000, 1000}}}};
  int64_t total = 0, largest = 0;
  const auto read = [&](const Shard& box) {
    const Array values(DType::kFloat32, box.LocalShape());
    total += values.size();
    largest = std::max(largest, values.bytes());
    return values;
  };
  EXPECT_EQ(CopyCommon(Shard::Whole(shape), read, wanted, {DType::kFloat32, {3000, 1000}}), total);
  EXPECT_EQ(total, 3000 * 1000);
  EXPECT_LE(largest, 4 << 20);
}

}  // namespace
}  // namespace partita
