#include "frontend/weights.h"

#include <cmath>
#include <random>

#include "io/safetensors.h"
#include "tests/io/scratch.h"

namespace partita {
namespace {

using testing::Each;
using testing::ElementsAre;

TEST(RandomWeights, AreTheSameUnderEverySharding) {
  const Model model{.initializations = {{"w", {.mean = 1, .deviation = 2, .zero_row = 5}}}};
  const WeightReader weights = RandomWeights(model, 3);
  const Array whole = weights("w", Shard::Whole({14, 201}));
  std::mt19937 random(1);
  const auto span = [&](int64_t extent) -> Span {
    const int64_t begin = random() % extent;
    return {extent, begin, static_cast<int64_t>(random() % (extent - begin + 1))};
  };
  for (int trial = 0; trial < 300; ++trial) {
    const Shard shard{{{span(2), span(7)}, {span(3), span(67)}}};
    ASSERT_EQ(weights("w", shard).ToDoubles(), ExtractShard(whole, shard).ToDoubles()) << trial;
  }
  EXPECT_THAT(weights("w", {{{{14, 5, 1}}, {{201, 0, 201}}}}).ToDoubles(), Each(0));
}

TEST(RandomWeights, AreTheSameOnSeveralThreads) {
  const WeightReader weights = RandomWeights({.initializations = {{"w", {0, 1}}}}, 3);
  const Array large = weights("w", {{{{1001, 0, 1001}}, {{811, 5, 800}}}});
  for (const int64_t row : {0, 333, 667, 1000}) {
    EXPECT_EQ(ExtractShard(large, {{{{1001, row, 1}}, {{800, 0, 800}}}}).ToDoubles(),
              weights("w", {{{{1001, row, 1}}, {{811, 5, 800}}}}).ToDoubles());
  }
}

TEST(RandomWeights, AreNormalAndDifferByNameAndSeed) {
  const Model model{.initializations = {{"a", {1, 2}}, {"b", {1, 2}}, {"scale", {1, 0}}}};
  const Shard shard = Shard::Whole({100'000});
  const std::vector<double> values = RandomWeights(model, 0)("a", shard).ToDoubles();
  const auto moment = [&](int power) {
    double sum = 0;
    for (const double value : values) sum += std::pow((value - 1) / 2, power);
    return sum / values.size();
  };
  // Each bound is four standard errors.
  EXPECT_NEAR(moment(1), 0, 0.013);
  EXPECT_NEAR(moment(2), 1, 0.018);
  EXPECT_NEAR(moment(4), 3, 0.124);
  EXPECT_NE(RandomWeights(model, 0)("b", shard).ToDoubles(), values);
  EXPECT_NE(RandomWeights(model, 1)("a", shard).ToDoubles(), values);
  EXPECT_THAT(RandomWeights(model, 0)("scale", Shard::Whole({})).ToDoubles(), ElementsAre(1));
  EXPECT_EQ(RandomWeights(model, 0)("a", Shard::Whole({})).ToDoubles()[0], values[0]);
}

class SafetensorsWeightsTest : public testing::Test {
 protected:
  SafetensorsWeightsTest() {
    model_.graph.tensors = {{"net.w", DType::kFloat32, {2, 2}, TensorKind::kParameter},
                            {"net.b", DType::kFloat32, {2}, TensorKind::kParameter}};
    model_.aliases["net.b"] = {"b"};
  }

  auto Opening(const std::string& name) const {
    return [this, name] { SafetensorsWeights(scratch_.Path(name), model_); };
  }

  const Array w_ = Array::FromDoubles({2, 2}, {1, 2, 3, 4}, DType::kBFloat16);
  const Array b_ = Array::FromDoubles({2}, {5, 6});
  Scratch scratch_;
  Model model_;
};

TEST_F(SafetensorsWeightsTest, ReadsShardsFromAFolderWithAnIndex) {
  WriteSafetensors(scratch_.Path("1.safetensors"), {{"net.w", w_}});
  WriteSafetensors(scratch_.Path("2.safetensors"), {{"b", b_}});
  scratch_.Write("model.safetensors.index.json",
                 R"({"weight_map": {"net.w": "1.safetensors", "b": "2.safetensors"}})");
  const WeightReader weights = SafetensorsWeights(scratch_.folder(), model_);
  EXPECT_THAT(weights("net.w", {{{{2, 0, 2}}, {{2, 1, 1}}}}).ToDoubles(), ElementsAre(2, 4));
  EXPECT_THAT(weights("net.b", Shard::Whole({2})).ToDoubles(), ElementsAre(5, 6));
}

TEST_F(SafetensorsWeightsTest, NamesTheTensorAtFault) {
  WriteSafetensors(scratch_.Path("few"), {{"net.w", w_}});
  EXPECT_THAT(Opening("few"), IsRefusedWith("few", "lacks the model's tensor 'net.b'"));
  WriteSafetensors(scratch_.Path("flat"), {{"net.w", w_.Reshaped({4})}, {"b", b_}});
  EXPECT_THAT(Opening("flat"), IsRefusedWith("'net.w' is bfloat16[4]", "[2,2]"));
  WriteSafetensors(scratch_.Path("ints"), {{"net.w", w_}, {"b", b_.CastTo(DType::kInt8)}});
  EXPECT_THAT(Opening("ints"), IsRefusedWith("'b' is int8[2]", "floats"));
}

TEST_F(SafetensorsWeightsTest, RefusesABadIndex) {
  WriteSafetensors(scratch_.Path("part"), {{"net.w", w_}});
  const std::vector<std::pair<std::string, std::string>> cases = {
      {R"({"weight_map": {"b": "../part"}})", "not inside its folder"},
      {R"({"weight_map": {"b": "part"}})", "lacks tensor 'b'"},
      {R"({"weight_map": {"b": 1}})", "maps tensor 'b' to 1"},
      {R"({"model_type": "gpt2"})", "no \"weight_map\""}};
  for (const auto& [text, reason] : cases) {
    scratch_.Write("index.json", text);
    EXPECT_THAT(Opening("index.json"), IsRefusedWith("index.json", reason));
  }
}

}  // namespace
}  // namespace partita
