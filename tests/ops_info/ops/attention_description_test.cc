#include "ops_info/attention_description.h"

#include <gtest/gtest.h>

#include <tuple>

#include "ops_info/fused/parts.h"
#include "ops_info/op_info.h"
#include "tests/support/samples.h"

namespace partita {
namespace {

auto SizesOf(const AttentionDescription& a) {
  return std::tuple(a.batch, a.queries, a.keys, a.key_heads, a.group, a.width, a.value_width,
                    a.bias, a.trains_bias);
}

TEST(AttentionDescription, ReadsTheFormAndTheSizes) {
  const auto floats = [](Shape shape) { return TensorType{DType::kBFloat16, std::move(shape)}; };
  const AttentionForm form{.scale = 0.5,
                           .mask = {.causal = true},
                           .has_bias = true,
                           .dropout = 0.25,
                           .dropout_stream = 9};
  const AttentionDescription attention(WholeCall("Attention", {AttributesOf(form),
                                                               {floats({2, 5, 12, 8}),
                                                                floats({2, 7, 3, 8}),
                                                                floats({2, 7, 3, 16}),
                                                                floats({2, 1, 1, 7}),
                                                                {DType::kInt64, {3}}}}));
  EXPECT_EQ(SizesOf(attention), std::tuple(2, 5, 7, 3, 4, 8, 16, Shape{2, 1, 1, 7}, false));
  EXPECT_EQ(AttributesOf(attention).ToString(),
            "causal=1 dropout=0.25 has_bias=1 scale=0.5 stream=9");
  EXPECT_EQ(attention.input_at.bias, 3);
  EXPECT_EQ(attention.input_at.random_key, 4);
}

TEST(AttentionDescription, ServesEveryOperatorOfTheFamily) {
  int packed = 0;
  for (const std::string& op : RegisteredOps()) {
    if (InfoOf(op).Family() != KernelFamily::kAttention) continue;
    for (const Sample& sample : InfoOf(op).Samples()) {
      const Call call = CallOf(op, sample);
      SCOPED_TRACE(Describe(call));
      const AttentionDescription attention(call);
      EXPECT_EQ(attention.input_at.count, std::ssize(call.inputs));
      if (const std::optional<int> key = attention.input_at.random_key) {
        EXPECT_EQ(call.inputs[*key].dtype, DType::kInt64);
      }
      if (!attention.packed) continue;
      EXPECT_EQ(SizesOf(attention), SizesOf(AttentionDescription(UnpackedAttention(call))));
      ++packed;
    }
  }
  EXPECT_GT(packed, 0);
}

// With split queries, the last rank's are the last of the sequence.
TEST(PositionMask, ItsShareIsThatOfTheKeysThatItLeaves) {
  for (const PositionMask mask :
       {PositionMask(), {true}, {true, 1}, {true, 64}, {true, 350}, {true, 900}}) {
    for (const auto& [queries, keys] : {std::pair(400, 400), {100, 400}, {400, 100}}) {
      if (mask.window > 0 && queries > keys) continue;
      const int first = std::max(keys - queries, 0);
      const KeyRange all = mask.KeysOfRun(first, queries, keys);
      double scores = 0;
      for (int query = first; query < first + queries; ++query) {
        const KeyRange seen = mask.KeysOf(query, keys);
        EXPECT_TRUE(all.begin <= seen.begin && seen.end <= all.end && all.end <= keys) << query;
        scores += seen.end - seen.begin;
      }
      EXPECT_NEAR(mask.ShareSeen(queries, keys), scores / queries / keys, 1.0 / keys);
      EXPECT_EQ(mask.HidesKeys(), scores < queries * keys);
    }
  }
}

TEST(PositionMask, TheLaterOfTheWindowAndTheDocumentBeginsTheKeys) {
  const auto keys_of = [](int64_t query, int64_t document_start) {
    const KeyRange seen = PositionMask{true, 3}.KeysOf(query, 10, document_start);
    return std::pair<int, int>(seen.begin, seen.end);
  };
  EXPECT_EQ(keys_of(1, 0), std::pair(0, 2));
  EXPECT_EQ(keys_of(7, 2), std::pair(5, 8));
  EXPECT_EQ(keys_of(7, 6), std::pair(6, 8));
  // Starts that no document has lead to no key that is not there.
  EXPECT_EQ(keys_of(1, -5), std::pair(0, 2));
  EXPECT_EQ(keys_of(7, 99), std::pair(8, 8));
}

}  // namespace
}  // namespace partita
