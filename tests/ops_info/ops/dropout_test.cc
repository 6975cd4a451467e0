#include <gmock/gmock.h>

#include <algorithm>

#include "ops_info/ops/philox.h"
#include "tests/support/arrays.h"
#include "tests/support/samples.h"

namespace partita {
namespace {

using testing::ElementsAre;

TEST(Philox, GivesRandom123sKnownAnswers) {
  EXPECT_THAT(RandomWords(0, 0, 0, 0).word,
              ElementsAre(0x6627e8d5, 0xe169c58d, 0xbc57ac4c, 0x9b00dbd8));
  EXPECT_THAT(RandomWords(~0UL, ~0U, ~0U, ~0UL).word,
              ElementsAre(0x408f276d, 0x41c83b0e, 0xa20bc7c6, 0x6d5451fd));
  EXPECT_THAT(RandomWords(0x299f31d0a4093822, 0x13198a2e, 0x03707344, 0x85a308d3243f6a88).word,
              ElementsAre(0xd16cfe09, 0x94fdcceb, 0x5001e420, 0x24126ea1));
}

std::vector<double> DroppedOnes(int64_t seed, int64_t step, int64_t stream) {
  const Sample sample{{{{DType::kFloat64, {100, 100}}, 1, 1}, {{DType::kInt64, {3}}}},
                      {{"rate", 0.75}, {"stream", stream}}};
  std::vector<Array> inputs = RandomInputs("Dropout", sample);
  inputs[1] = Array::FromInts({3}, {seed, step, 0});
  return EvaluateReference(CallOf("Dropout", sample), inputs)[0].ToDoubles();
}

TEST(Dropout, KeepsItsShareAndTheMean) {
  const std::vector<double> y = DroppedOnes(1, 2, 3);
  EXPECT_THAT(y, testing::Each(testing::AnyOf(0, 4)));
  EXPECT_NEAR(std::ranges::count(y, 4), 2500, 4 * 43);  // Four standard deviations.
}

TEST(Dropout, EachSeedStepAndStreamHasItsOwnMask) {
  const std::vector<double> y = DroppedOnes(1, 2, 3);
  EXPECT_EQ(DroppedOnes(1, 2, 3), y);
  EXPECT_NE(DroppedOnes(2, 2, 3), y);
  EXPECT_NE(DroppedOnes(1, 3, 3), y);
  EXPECT_NE(DroppedOnes(1, 2, 4), y);
}

TEST(Dropout, AMicroBatchDrawsItsRowsOfTheBatchsMask) {
  int checked = 0;
  for (const std::string op : {"Dropout", "Attention", "AttentionGrad"}) {
    for (const Sample& sample : InfoOf(op).Samples()) {
      const Call whole = CallOf(op, sample);
      const auto key = std::ranges::find(whole.inputs, TensorType{DType::kInt64, {3}});
      if (key == whole.inputs.end() || whole.inputs[0].shape.empty()) continue;
      SCOPED_TRACE(Describe(whole));
      std::vector<Array> inputs = RandomInputs(op, sample);
      const Array expected = EvaluateReference(whole, inputs)[0];
      // The last rows, named by the key and not by the shard.
      Call local = SplitCall(whole, 0, 2).back();
      inputs = LocalInputs(local, inputs);
      Span& rows = local.input_shards[0].dims[0][0];
      inputs[key - whole.inputs.begin()].values<int64_t>()[2] = rows.begin;
      rows = {rows.extent, 0, rows.size, /*is_batch=*/true};
      EXPECT_TRUE(ArraysNear(EvaluateReference(local, inputs)[0],
                             ExtractShard(expected, local.output_shards[0]), 0));
      ++checked;
    }
  }
  EXPECT_GE(checked, 3);
}

}  // namespace
}  // namespace partita
