// The families with routed experts. tests/python/families_test.py holds them to transformers.

#include <algorithm>
#include <array>
#include <functional>
#include <random>
#include <set>

#include "frontend/hf/import.h"
#include "frontend/quantized.h"
#include "frontend/stored_forms.h"
#include "frontend/weight_files.h"
#include "frontend/weights.h"
#include "io/glob.h"
#include "ops_info/step/precision.h"
#include "tests/io/scratch.h"

namespace partita {
namespace {

using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;

constexpr auto kFamilies =
    std::to_array({"mixtral", "qwen3_moe", "deepseek_v2", "deepseek_v3", "gpt_oss"});

// Of two equal keys the later counts, so `more` may override.
std::string Routed(std::string_view type, std::string_view more = R"("use_cache": true)") {
  return fmt::format(R"({{"model_type": "{}", "vocab_size": 11, "hidden_size": 12,
      "intermediate_size": 6, "moe_intermediate_size": 6, "num_hidden_layers": 1,
      "num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 4, "q_lora_rank": 4,
      "kv_lora_rank": 4, "qk_nope_head_dim": 4, "qk_rope_head_dim": 4, "v_head_dim": 2,
      "first_k_dense_replace": 0, "n_routed_experts": 8, "num_local_experts": 8, "n_group": 4,
      "topk_group": 2, "num_experts_per_tok": 2, {}}})",
                     type, more);
}

// Each dimension is cut into two factors, of which any span is held.
Shard RandomShard(const Shape& shape, std::mt19937& random) {
  Shard shard;
  for (const int64_t extent : shape) {
    int64_t outer = 1 + random() % extent;
    while (extent % outer != 0) --outer;
    std::vector<Span>& spans = shard.dims.emplace_back();
    for (const int64_t factor : {outer, extent / outer}) {
      const int64_t size = 1 + random() % factor;
      spans.push_back({factor, static_cast<int64_t>(random() % (factor - size + 1)), size});
    }
  }
  return shard;
}

void ExpectShardsOf(const Array& whole, const std::function<Array(const Shard&)>& read) {
  std::mt19937 random(1);
  for (int trial = 0; trial < 20; ++trial) {
    const Shard shard =
        trial == 0 ? Shard::Whole(whole.shape()) : RandomShard(whole.shape(), random);
    ASSERT_EQ(read(shard).ToDoubles(), ExtractShard(whole, shard).ToDoubles());
  }
}

Array RandomBytes(const Shape& shape, int least, int most) {
  std::mt19937 random(2);
  Array bytes(DType::kUInt8, shape);
  for (uint8_t& byte : bytes.values<uint8_t>()) byte = least + random() % (most - least + 1);
  return bytes;
}

class RoutedFamiliesTest : public testing::Test {
 protected:
  Model Load(const std::string& config, ModelOptions options = {}) const {
    options.batch = 2;
    options.sequence = 5;
    return LoadHuggingFace(scratch_.Write("config.json", config), options);
  }

  StoredArrays Save(const Model& model, const std::string& name, DType dtype) const {
    const WeightReader weights = RandomWeights(model, 0);
    WriteTensors(scratch_.Path(name), ParametersToSave(model, dtype, weights));
    return ReadSafetensors(scratch_.Path(name));
  }

  StoredArrays Store(const std::map<std::string, Array>& arrays) const {
    WriteSafetensors(scratch_.Path("quantized"), arrays);
    return ReadSafetensors(scratch_.Path("quantized"));
  }

  Scratch scratch_;
  const std::shared_ptr<ArrayReader> reader_ = std::make_shared<ArrayReader>();
};

// The defaults of these two are the published models, less DeepSeek's layer for further tokens.
TEST_F(RoutedFamiliesTest, DefaultsHaveThePublishedSizes) {
  for (const auto& [type, size] :
       {std::pair{"mixtral", 46'702'792'704}, {"deepseek_v3", 671'026'419'200}}) {
    int64_t count = 0;
    const Model model = Load(fmt::format(R"({{"model_type": "{}"}})", type));
    for (const StoredTensorNote& note : model.stored) count += NumElements(note.shape);
    EXPECT_EQ(count, size) << type;
  }
}

TEST_F(RoutedFamiliesTest, AnyShardOfWhatWasSavedIsReadBack) {
  for (const char* type : kFamilies) {
    Model model = Load(Routed(type));
    for (auto& [name, start] : model.initializations) start.deviation = 1;
    Save(model, "saved", DType::kFloat32);
    const WeightReader saved = SafetensorsWeights(scratch_.Path("saved"), model);
    for (const StoredTensorNote& note : model.stored) {
      SCOPED_TRACE(note.name);
      ExpectShardsOf(RandomWeights(model, 0)(note.name, Shard::Whole(note.shape)),
                     std::bind_front(saved, note.name));
    }
  }
}

TEST_F(RoutedFamiliesTest, ExpertsOfSeveralTypesAreNotRounded) {
  const std::vector<double> want = {0x1p100, 1 + 0x1p-10, 1 + 0x1p-20};
  std::vector<LazyTensor> tensors;
  for (const DType dtype : {DType::kBFloat16, DType::kFloat16, DType::kFloat32}) {
    const Array expert = Array::FromDoubles({1}, {want[tensors.size()]}, dtype);
    tensors.push_back({{1}, std::bind_front(ExtractShard, expert)});
  }
  const StoredForm form{.endings = {".weight"}, .dims = {{1}}};
  EXPECT_EQ(ReadFromForm(form, tensors, Shard::Whole({3, 1})).ToDoubles(), want);
}

TEST_F(RoutedFamiliesTest, TheRouterAndItsBiasStayInFloat32) {
  for (const char* type : kFamilies) {
    const Graph graph = WithPrecision(Load(Routed(type)).graph, DType::kBFloat16);
    int routers = 0;
    for (const Tensor& tensor : graph.tensors) {
      if (!IsFloat(tensor.dtype) || tensor.name.find("/Cast") != std::string::npos) continue;
      const bool is_router = MatchesAnyGlob({"*.gate[./]*", "*.router[./]*"}, tensor.name);
      routers += is_router;
      if (!is_router && !tensor.name.ends_with("gate_up_proj")) continue;
      EXPECT_EQ(tensor.dtype, is_router ? DType::kFloat32 : DType::kBFloat16) << tensor.name;
    }
    EXPECT_GT(routers, 2) << type;
  }
  const StoredArrays saved = Save(Load(Routed("deepseek_v3")), "saved", DType::kBFloat16);
  EXPECT_EQ(saved.at("model.layers.0.mlp.gate.e_score_correction_bias").dtype, DType::kFloat32);
  EXPECT_EQ(saved.at("model.layers.0.mlp.experts.7.up_proj.weight").dtype, DType::kBFloat16);
}

TEST_F(RoutedFamiliesTest, GlobsMatchAStackByAnyOfItsNames) {
  const auto frozen_by = [&](const std::string& glob) {
    std::vector<std::string> names;
    for (const StoredTensorNote& note : Load(Routed("mixtral"), {.freeze = {glob}}).stored) {
      if (!note.trained) names.push_back(note.name.substr(note.name.find("moe.") + 4));
    }
    return names;
  };
  EXPECT_THAT(frozen_by("*.w2.weight"), ElementsAre("experts.down_proj"));
  EXPECT_THAT(frozen_by("*.w[13].*"), ElementsAre("experts.gate_up_proj"));
  EXPECT_THAT(frozen_by("*.mlp.experts.gate_up_proj"), ElementsAre("experts.gate_up_proj"));
  EXPECT_THAT(frozen_by("*.mlp.gate.weight"), ElementsAre("gate.weight"));
  for (const char* glob : {"*.w1.weight", "*.experts.3.*"})
    EXPECT_THAT([&] { frozen_by(glob); }, IsRefusedWith(glob, "parts of the one parameter"));
}

TEST_F(RoutedFamiliesTest, NamesAMissingExpertAndBrieflyALayerThatGoesUnused) {
  Save(Load(Routed("deepseek_v3", R"("num_hidden_layers": 2)")), kWeightsFile, DType::kFloat32);
  const Model model = Load(Routed("deepseek_v3"));
  EXPECT_THAT(model.warnings,
              ElementsAre(AllOf(HasSubstr("'model.layers.1.input_layernorm.weight' and 37 more in "
                                          "'model.layers.1.*';"),
                                HasSubstr("neither trained nor saved"))));
  std::map<std::string, Array> arrays;
  for (const auto& [name, stored] : Save(model, "saved", DType::kFloat32))
    arrays[name] = ReadArray(stored);
  arrays.erase("model.layers.0.mlp.experts.5.up_proj.weight");
  Store(arrays);
  EXPECT_THAT([&] { SafetensorsWeights(scratch_.Path("quantized"), model); },
              IsRefusedWith("lacks", "'model.layers.0.mlp.experts.5.up_proj.weight'"));
}

TEST_F(RoutedFamiliesTest, Fp8IsWidenedByBlocksOfWhichTheLastMayBeSmaller) {
  StoredArrays stored =
      Store({{"few", Array::FromInts({1, 6}, {0x01, 0x08, 0x38, 0x7E, 0xC4, 0x80}, DType::kUInt8)},
             {"one", Array::FromDoubles({}, {2})},
             {"ones", Array::FromInts({2, 10, 6}, std::vector<int64_t>(120, 0x38), DType::kUInt8)},
             {"scales", RandomBytes({2, 3, 2}, 1, 99).CastTo(DType::kBFloat16)}});
  EXPECT_THAT(
      WidenedFp8(stored["few"], stored["one"], {}, reader_).read(Shard::Whole({1, 6})).ToDoubles(),
      ElementsAre(0x1p-8, 0x1p-5, 2, 896, -6, 0));
  const std::vector<double> scales = ReadArray(stored["scales"]).ToDoubles();
  std::vector<double> want(120);
  for (int i = 0; i < 120; ++i) want[i] = scales[i / 60 * 6 + i / 6 % 10 / 4 * 2 + i % 6 / 5];
  ExpectShardsOf(Array::FromDoubles({2, 10, 6}, want),
                 WidenedFp8(stored["ones"], stored["scales"], Shape{4, 5}, reader_).read);
  EXPECT_THAT([&] { WidenedFp8(stored["ones"], stored["scales"], Shape{5, 5}, reader_); },
              IsRefusedWith("'scales'", "weight_block_size"));
}

TEST_F(RoutedFamiliesTest, AnyShardOfMxfp4IsAPartOfTheWhole) {
  StoredArrays stored = Store({{"blocks", RandomBytes({2, 6, 3, 16}, 0, 255)},
                               {"scales", RandomBytes({2, 6, 3}, 120, 130)}});
  const LazyTensor tensor = WidenedMxfp4(stored["blocks"], stored["scales"], {2, 6, 96}, reader_);
  ExpectShardsOf(tensor.read(Shard::Whole(tensor.shape)), tensor.read);
  EXPECT_THAT([&] { WidenedMxfp4(stored["blocks"], stored["scales"], {2, 6, 64}, reader_); },
              IsRefusedWith("'scales'", "uint8[2,6,2]"));
}

TEST_F(RoutedFamiliesTest, TheFingerprintShowsTheRouting) {
  std::set<std::string> seen;
  for (const char* change :
       {R"("use_cache": true)", R"("num_experts_per_tok": 3)", R"("topk_group": 1)",
        R"("norm_topk_prob": false)", R"("routed_scaling_factor": 1)",
        R"("rope_interleave": false)", R"("rope_scaling": {"type": "linear", "factor": 2})",
        R"("rope_scaling": {"type": "linear", "factor": 2, "mscale_all_dim": 1})"}) {
    EXPECT_TRUE(seen.insert(Load(Routed("deepseek_v3", change)).fingerprint).second) << change;
  }
  EXPECT_NE(Load(Routed("gpt_oss", R"("swiglu_limit": 1)")).fingerprint,
            Load(Routed("gpt_oss")).fingerprint);
}

TEST_F(RoutedFamiliesTest, TheConfigAsksForABalancingLossByItsRouterLogits) {
  EXPECT_EQ(Load(Routed("mixtral", R"("router_aux_loss_coef": 0.5)")).balance_loss, 0);
  EXPECT_EQ(Load(Routed("mixtral", R"("output_router_logits": true)")).balance_loss, 0.001);
  EXPECT_EQ(Load(Routed("deepseek_v3", R"("output_router_logits": true)")).balance_loss, 0);
}

TEST_F(RoutedFamiliesTest, RefusesSettingsByName) {
  const std::string jitter = Routed("mixtral", R"("router_jitter_noise": 0.01)");
  const std::vector<std::pair<std::string, std::string>> cases = {
      {jitter, "router_jitter_noise"},
      {Routed("mixtral", R"("num_experts_per_tok": 9)"), "from 1 to 8"},
      {Routed("mixtral", R"("num_experts": 1e6)"), R"("num_experts" is)"},
      {R"({"model_type": "mixtral", "n_experts": 4})", R"(did you mean "num_local_experts")"},
      {R"({"model_type": "deepseek_v2"})", R"("num_experts_per_tok" is not set)"},
      {Routed("qwen3_moe", R"("mlp_only_layers": 0)"), "list of whole numbers"},
      {Routed("deepseek_v2", R"("topk_method": "noaux_tc")"), "group_limited_greedy"},
      {Routed("deepseek_v2", R"("scoring_func": "sigmoid")"), "scoring_func"},
      {Routed("deepseek_v2", R"("n_shared_experts": 0, "mlp_bias": true)"), "mlp_bias"},
      {Routed("deepseek_v3", R"("moe_layer_freq": 2)"), "moe_layer_freq"},
      {Routed("deepseek_v3", R"("n_group": 3)"), "3 groups do not divide"},
      {Routed("deepseek_v3", R"("n_group": 8)"), "two best experts"},
      {Routed("deepseek_v3", R"("num_experts_per_tok": 5)"), "those groups have 4 experts"},
      {Routed("deepseek_v3", R"("qk_rope_head_dim": 3)"), "even"},
      {Routed("gpt_oss", R"("quantization_config": {"quant_method": "awq"})"), "fp8 and mxfp4"}};
  for (const auto& [config, reason] : cases)
    EXPECT_THAT([&] { Load(config); }, IsRefusedWith("config.json", reason));
  EXPECT_THAT(Load(jitter, {.training = false}).warnings, IsEmpty());
  EXPECT_THAT(Load(jitter, {.dropout = 0}).warnings, IsEmpty());
  EXPECT_THAT(Load(Routed("deepseek_v2", R"("norm_topk_prob": true)")).warnings,
              ElementsAre(HasSubstr("does not read it")));
}

}  // namespace
}  // namespace partita
