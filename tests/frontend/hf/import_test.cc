#include "frontend/hf/import.h"

#include <algorithm>
#include <cmath>
#include <filesystem>
#include <numeric>
#include <set>
#include <tuple>

#include "frontend/hf/families.h"
#include "frontend/hf/save.h"
#include "frontend/weight_files.h"
#include "frontend/weights.h"
#include "io/safetensors.h"
#include "ops_info/attention_description.h"
#include "tests/io/scratch.h"
#include "tests/support/evaluate.h"

namespace partita {
namespace {

using testing::Contains;
using testing::DoubleNear;
using testing::Each;
using testing::ElementsAre;
using testing::Field;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::Pointwise;

// A small model's config. Of two equal keys the later counts, so `more` may override.
std::string Gpt2(std::string_view more = R"("use_cache": true)") {
  return fmt::format(R"({{"model_type": "gpt2", "vocab_size": 11, "n_positions": 8, "n_embd": 8,
                          "n_layer": 2, "n_head": 2, {}}})",
                     more);
}

std::string Llama(std::string_view more = R"("use_cache": true)") {
  return fmt::format(R"({{"model_type": "llama", "vocab_size": 11, "hidden_size": 16,
      "intermediate_size": 12, "num_hidden_layers": 2, "num_attention_heads": 4, {}}})",
                     more);
}

// The same sizes in any family.
std::string Small(std::string_view type, std::string_view more = R"("use_cache": true)") {
  const std::string keys = fmt::format(R"("vocab_size": 11, "hidden_size": 16, "n_inner": 12,
      "intermediate_size": 12, "num_hidden_layers": 2, "num_attention_heads": 4, "head_dim": 4,
      "num_key_value_heads": 2, "num_experts_per_tok": 2, "pad_token_id": null, {})",
                                       more);
  const char* section = hf::FindFamily(type)->text_section;
  return fmt::format(R"({{"model_type": "{}", {}}})", type,
                     section != nullptr ? fmt::format(R"("{}": {{{}}})", section, keys) : keys);
}

// Element k is ((7k² + 13k + s) mod 41 - 20) / 32, where s is the sum of the name's bytes.
std::map<std::string, Array> PatternedWeights(const Model& model) {
  std::map<std::string, Array> weights;
  for (const StoredTensorNote& note : model.stored) {
    const int64_t salt = std::accumulate(note.name.begin(), note.name.end(), 0);
    std::vector<double> values(NumElements(note.shape));
    for (int64_t k = 0; k < values.size(); ++k) {
      values[k] = ((7 * k * k + 13 * k + salt) % 41 - 20) / 32.0;
    }
    weights[note.name] = Array::FromDoubles(note.shape, values, DType::kFloat32);
  }
  return weights;
}

int64_t CountParameters(const Model& model) {
  int64_t count = 0;
  for (const TensorId id : model.graph.TensorsOfKind(TensorKind::kParameter)) {
    count += NumElements(model.graph.tensors[id].shape);
  }
  return count;
}

// The rate of each node that drops anything.
std::vector<double> DropoutRates(const Model& model) {
  std::vector<double> rates;
  std::set<int64_t> streams;
  for (const Node& node : model.graph.nodes) {
    if (node.op != "Dropout" && node.op != "Attention") continue;
    const double rate = node.attributes.Float(node.op == "Dropout" ? "rate" : "dropout");
    if (rate == 0) continue;
    rates.push_back(rate);
    EXPECT_TRUE(streams.insert(node.attributes.Int("stream")).second) << node.name;
  }
  return rates;
}

class HuggingFaceTest : public testing::Test {
 protected:
  Model Load(const std::string& config, ModelOptions options = {}) const {
    options.batch = options.batch.value_or(2);
    options.sequence = options.sequence.value_or(5);
    return LoadHuggingFace(scratch_.Write("config.json", config), options);
  }

  Scratch scratch_;
};

// The logits are those of transformers 5.17 in evaluation mode, with PatternedWeights.
TEST_F(HuggingFaceTest, GivesTheLogitsOfTransformers) {
  const std::vector<std::pair<std::string, std::vector<double>>> cases = {
      {Gpt2(), {0.807989, -0.542378, 0.640256, -0.583901, 0.419566}},
      {Gpt2(R"("n_inner": 6, "activation_function": "relu", "layer_norm_epsilon": 0.01,
               "scale_attn_by_inverse_layer_idx": true, "tie_word_embeddings": false)"),
       {-1.317384, -0.172905, 0.660423, 0.346861, 0.306176}},
      {Llama(), {-0.443669, 0.46225, -0.180812, 0.496793, -0.613325}},
      {Llama(R"("num_key_value_heads": 2, "head_dim": 8, "attention_bias": true, "mlp_bias": true,
                "tie_word_embeddings": true, "pad_token_id": 1, "rope_theta": 50,
                "rope_scaling": {"rope_type": "llama3", "factor": 8, "low_freq_factor": 1,
                  "high_freq_factor": 4, "original_max_position_embeddings": 32})"),
       {0.538638, -0.355216, 0.627024, 0.918451, -0.050274}},
      {Llama(R"("hidden_act": "gelu",
                "rope_parameters": {"rope_type": "linear", "factor": 2, "rope_theta": 20})"),
       {-0.457651, 0.461039, -0.230931, 0.511744, -0.564423}},
  };
  for (const auto& [config, want] : cases) {
    for (const bool fuse : {true, false}) {
      const Model model = Load(config, {.training = false, .fuse_attention = fuse});
      EXPECT_EQ(std::ranges::count(model.graph.nodes, "Attention", &Node::op), fuse ? 2 : 0);
      std::map<std::string, Array> values = PatternedWeights(model);
      values["input_ids"] = Array::FromInts({2, 5}, {3, 1, 4, 1, 5, 9, 2, 6, 10, 0});
      const Array output = EvaluateGraph(model.graph, values)[0];
      ASSERT_THAT(output.shape(), ElementsAre(2, 5, 11));
      const std::vector<double> logits = output.ToDoubles();
      const std::vector<double> got = {logits[0], logits[27], logits[54], logits[89], logits[106]};
      EXPECT_THAT(got, Pointwise(DoubleNear(3e-6), want)) << config;
    }
  }
}

TEST_F(HuggingFaceTest, PresetsHaveTheirPublishedSizes) {
  const ModelOptions options{.batch = 4, .sequence = 1024};
  EXPECT_EQ(CountParameters(LoadHuggingFace("configs/models/gpt2-124m", options)), 124'439'808);
  const Model llama = LoadHuggingFace("configs/models/llama3-8b/config.json", options);
  EXPECT_EQ(CountParameters(llama), 8'030'261'248);
  EXPECT_FALSE(llama.weights);
  EXPECT_THAT(llama.warnings, IsEmpty());
  EXPECT_EQ(llama.graph.TensorsOfKind(TensorKind::kConstant).size(), 2);
  EXPECT_THAT(llama.graph.nodes, Contains(Field(&Node::name, "layers.31.self_attn/Attention")));
  EXPECT_THAT(llama.graph.nodes, Contains(Field(&Node::name, "layers.3.mlp.up_proj/MatMul")));
}

TEST_F(HuggingFaceTest, DropoutFollowsTheConfigUnlessOverridden) {
  const std::string config = Gpt2(R"("embd_pdrop": 0.2, "attn_pdrop": 0.3)");
  EXPECT_THAT(DropoutRates(Load(config)), ElementsAre(0.2, 0.3, 0.1, 0.1, 0.3, 0.1, 0.1));
  EXPECT_THAT(DropoutRates(Load(config, {.dropout = 0.5})), Each(0.5));
  EXPECT_THAT(DropoutRates(Load(config, {.dropout = 0})), IsEmpty());
  EXPECT_THAT(DropoutRates(Load(config, {.training = false, .dropout = 0.5})), IsEmpty());
  EXPECT_THAT(DropoutRates(Load(Llama(), {.dropout = 0.5})), ElementsAre(0.5, 0.5));
  EXPECT_THAT(DropoutRates(Load(Small("phi3", R"("resid_pdrop": 0.2, "attention_dropout": 0.3)"))),
              ElementsAre(0.3, 0.2, 0.2, 0.3, 0.2, 0.2));
}

TEST_F(HuggingFaceTest, InitialisesAsTransformersDoes) {
  const auto gpt2 = Load(Gpt2(R"("initializer_range": 0.5)")).initializations;
  EXPECT_EQ(gpt2.at("transformer.h.1.mlp.c_fc.weight").deviation, 0.5);
  EXPECT_EQ(gpt2.at("transformer.h.1.mlp.c_proj.weight").deviation, 0.25);
  EXPECT_EQ(gpt2.at("transformer.h.1.mlp.c_proj.bias").deviation, 0);
  EXPECT_EQ(gpt2.at("transformer.ln_f.weight").mean, 1);
  const auto llama = Load(Llama(R"("pad_token_id": -1)")).initializations;
  EXPECT_EQ(llama.at("model.embed_tokens.weight").zero_row, 10);
  EXPECT_EQ(llama.at("lm_head.weight").zero_row, std::nullopt);
  EXPECT_EQ(llama.at("lm_head.weight").deviation, 0.02);
  EXPECT_EQ(Load(Small("gemma2")).initializations.at("model.norm.weight").mean, 0);
}

TEST_F(HuggingFaceTest, FreezesByName) {
  const Model model = Load(Llama(), {.freeze = {"model.*"}, .unfreeze = {"model.norm.*"}});
  std::vector<std::string> trained;
  for (const Tensor& tensor : model.graph.tensors) {
    if (tensor.trainable) trained.push_back(tensor.name);
  }
  EXPECT_THAT(trained, ElementsAre("model.norm.weight", "lm_head.weight"));
}

TEST_F(HuggingFaceTest, TheFingerprintIsOfTheArchitectureAlone) {
  const std::string fingerprint = Load(Llama()).fingerprint;
  EXPECT_EQ(Load(Llama(R"("rope_theta": 1e4)"), {.batch = 7}).fingerprint, fingerprint);
  for (const char* change : {R"("rope_theta": 5)", R"("hidden_act": "relu")",
                             R"("num_attention_heads": 2)", R"("num_hidden_layers": 3)"}) {
    EXPECT_NE(Load(Llama(change)).fingerprint, fingerprint) << change;
  }
  EXPECT_NE(Load(Gpt2(R"("n_head": 4)")).fingerprint, Load(Gpt2()).fingerprint);
}

TEST_F(HuggingFaceTest, TheFingerprintShowsFamiliesAndTheirSettingsButNotTheSequence) {
  std::set<std::string> seen;
  const auto expect_new = [&](const std::string& config) {
    const std::string fingerprint = Load(config).fingerprint;
    EXPECT_TRUE(seen.insert(fingerprint).second) << config;
    EXPECT_EQ(Load(config, {.sequence = 2}).fingerprint, fingerprint) << config;
  };
  for (const hf::Family& family : hf::Families()) expect_new(Small(family.model_type));
  for (const char* change :
       {R"("sliding_window": 9)", R"("final_logit_softcapping": 9)",
        R"("query_pre_attn_scalar": 9)", R"("layer_types": ["attention", "sliding_attention"])",
        R"("rope_scaling": {"type": "yarn", "factor": 1, "attention_factor": 2})",
        R"("max_position_embeddings": 3, "rope_scaling": {"type": "dynamic", "factor": 2})",
        R"("max_position_embeddings": 3,
           "rope_scaling": {"type": "longrope", "short_factor": [1, 1], "long_factor": [1, 2]})"}) {
    expect_new(Small("gemma2", change));
  }
}

TEST_F(HuggingFaceTest, ANullWindowIsNoneAndAnAbsentOneIsTheDefault) {
  const auto window = [&](const std::string& config) {
    const Graph graph = Load(config, {.sequence = 4097}).graph;
    return AttentionFormOf(std::ranges::find(graph.nodes, "Attention", &Node::op)->attributes)
        .mask.window;
  };
  EXPECT_EQ(window(Small("mistral", R"("sliding_window": null)")), 0);
  EXPECT_EQ(window(Small("mistral")), 4096);
}

TEST_F(HuggingFaceTest, ALargeModelIsSavedInShardsThatReplaceTheEarlierFiles) {
  const Model start = Load(Small("gemma3"));
  EXPECT_THAT(start.warnings, ElementsAre(HasSubstr("no weights for the vision tower")));
  const std::map<std::string, Array> parameters = PatternedWeights(start);
  std::map<std::string, Array> all = parameters;
  all["vision_tower.scale"] = Array::FromDoubles({3}, {1, 2, 3}, DType::kBFloat16);
  WriteSafetensors(scratch_.Path("model.safetensors"), all);

  // Each saves over the files that all of them took the tower from.
  std::vector<std::pair<int64_t, FolderContents>> saves;
  for (const int64_t most : {4000, 4000, 1000, 1'000'000}) {
    saves.emplace_back(most, FolderContents(start, DType::kFloat32, most));
  }
  const WeightReader read = [&](const std::string& name, const Shard& slab) {
    return ExtractShard(parameters.at(name), slab);
  };
  for (const auto& [most, contents] : saves) {
    contents.Save(scratch_.folder(), ParametersToSave(start, DType::kFloat32, read));
    const StoredArrays saved = ReadWeightsFile(*FindWeightsFile(scratch_.folder()));
    ASSERT_EQ(saved.size(), all.size());
    std::map<std::string, std::vector<int64_t>> sizes_in_file;
    for (const auto& [name, stored] : saved) {
      EXPECT_EQ(stored.dtype, all.at(name).dtype()) << name;
      EXPECT_EQ(ReadArray(stored).ToDoubles(), all.at(name).ToDoubles()) << name;
      sizes_in_file[stored.path].push_back(all.at(name).bytes());
    }
    for (const auto& [path, sizes] : sizes_in_file) {
      if (sizes.size() == 1) continue;
      EXPECT_LE(std::reduce(sizes.begin(), sizes.end()), most) << path;
    }
    const int64_t files = std::ssize(sizes_in_file);
    EXPECT_EQ(files == 1, most == 1'000'000);
    const int64_t others = files == 1 ? 1 : 2;  // The config and the index.
    EXPECT_EQ(std::distance(std::filesystem::directory_iterator(scratch_.folder()), {}),
              files + others);
    EXPECT_THAT(Load(Small("gemma3")).warnings, IsEmpty());
  }
}

TEST_F(HuggingFaceTest, ReadsConfigsAsPeopleSaveThem) {
  const std::string untidy =
      "\xEF\xBB\xBF// mine\r\n" +
      Gpt2(R"("n_inner": null, "pruned_heads": {}, "n_embd": 8.0, "notes": [{"a": 1}])") + "\r\n";
  EXPECT_EQ(Load(untidy).fingerprint, Load(Gpt2()).fingerprint);
  const std::string unset = Llama(R"("head_dim": null, "num_key_value_heads": null,
      "rope_scaling": null, "pad_token_id": null, "sliding_window": null, "architectures": null)");
  EXPECT_EQ(Load(unset).fingerprint, Load(Llama()).fingerprint);
}

TEST_F(HuggingFaceTest, TakesTheSequenceFromTheFlagTheDataOrTheModel) {
  const std::string path = scratch_.Write("config.json", Gpt2());
  const auto shape = [&](const ModelOptions& options) {
    const Graph graph = LoadHuggingFace(path, options).graph;
    return graph.tensors[graph.outputs[0]].shape;
  };
  EXPECT_THAT(shape({.batch = 3, .data_shapes = {{"input_ids", {99, 6}}}}), ElementsAre(3, 6, 11));
  EXPECT_THAT(shape({.assume_open_dims = true}), ElementsAre(2, 8, 11));
  EXPECT_THAT([&] { shape({.batch = 3}); }, IsRefusedWith("`seq=N`"));
  EXPECT_THAT([&] { shape({.batch = 3, .sequence = 9}); }, IsRefusedWith("n_positions", "`seq`"));
}

TEST_F(HuggingFaceTest, RefusesSettingsByName) {
  const std::vector<std::pair<std::string, std::string>> cases = {
      {"{", "not valid JSON"},
      {"{}", R"("model_type" is not set)"},
      {Gpt2(R"("model_type": "bert")"), R"("model_type" is "bert")"},
      {Gpt2(R"("architectures": ["GPT2ForTokenClassification"])"), "GPT2ForTokenClassification"},
      {Gpt2(R"("add_cross_attention": true)"), "add_cross_attention"},
      {Gpt2(R"("pruned_heads": {"0": [1]})"), "pruned_heads"},
      {Gpt2(R"("activation_function": "prelu")"), "prelu"},
      {Gpt2(R"("n_head": 3)"), "3 heads do not divide"},
      {Gpt2(R"("n_head": 0)"), R"("n_head" is 0)"},
      {Gpt2(R"("n_embd": "8")"), "must be a number"},
      {Gpt2(R"("vocab_size": null)"), R"("vocab_size" is null)"},
      {Gpt2(R"("n_layer": {})"), R"("n_layer" is {})"},
      {Llama(R"("tie_word_embeddings": null)"), R"("tie_word_embeddings" is null)"},
      {Llama(R"("hidden_act": null)"), R"("hidden_act" is null)"},
      {Llama(R"("rope_theta": 1e-300)"), "frequencies overflow"},
      {Gpt2(R"("n_layer": 1e9)"), "from 1 to 10000"},
      {Gpt2(R"("resid_pdrop": 1)"), "below 1"},
      {Llama(R"("num_key_value_heads": 3)"), "num_key_value_heads"},
      {Llama(R"("head_dim": 3)"), "even"},
      {Llama(R"("rope_scaling": {"type": "su"})"), R"("rope_scaling.type" is "su")"},
      {Llama(R"("rope_scaling": {"type": "longrope", "short_factor": [1]})"), "list of 2 numbers"},
      {Llama(R"("rope_parameters": {"full_attention": {"rope_theta": 5}})"), "one set for all"},
      {Small("gemma3_text", R"("rope_parameters": {"rope_theta": 5})"), "one set under"},
      {Small("gemma3_text", R"("sliding_window_pattern": 2, "rope_scaling": {"type": "linear"})"),
       R"(name it "rope_type")"},
      {Small("gemma3", R"("use_bidirectional_attention": true)"), "text_config.use_bidirectional"},
      {Small("gemma3", R"("is_causal": false)"), "text_config.is_causal"},
      {Small("gemma2", R"("final_logit_softcapping": 0)"), "above 0"},
      {Small("gemma2", R"("hidden_act": "gelu")"), R"(did you mean "hidden_activation")"},
      {Small("gemma2", R"("sliding_window": null)"), "layer 0 is of the type sliding_attention"},
      {Small("phi3", R"("sliding_windows": 4)"), R"(did you mean "sliding_window")"},
      {Small("phi3", R"("partial_rotary_factor": 0.75)"), "an even number"},
      {Small("qwen3", R"("layer_types": ["full_attention"])"), "each of the 2 layers"},
      {Small("qwen3", R"("layer_types": ["attention", "mamba"])"), "not mamba"},
      {Small("qwen2", R"("layer_types": ["full_attention", "sliding_attention"])"),
       "use_sliding_window"},
      {Llama(R"("rope_parameters": {"rope_type": "linear"})"), "rope_parameters.factor"},
      {Llama(R"("partial_rotary_factor": 0.5)"), "partial_rotary_factor"},
      {Llama(R"("sliding_window": 4)"), "sliding_window"},
      {Llama(R"("is_causal": false)"), "is_causal"},
      {Llama(R"("quantization_config": {"bits": 4})"), "quantization_config"},
  };
  for (const auto& [config, reason] : cases) {
    EXPECT_THAT([&] { Load(config); }, IsRefusedWith("config.json", reason));
  }
}

TEST_F(HuggingFaceTest, ReadsWeightsWithoutPrefixAndUnderTheTiedName) {
  const std::map<std::string, Array> weights = PatternedWeights(Load(Gpt2()));
  std::map<std::string, Array> file = {{"h.0.attn.bias", Array(DType::kBool, {1, 1, 8, 8})}};
  for (const auto& [name, values] : weights) {
    const std::string bare = name.substr(name.find('.') + 1);
    file[bare == "wte.weight" ? "lm_head.weight" : bare] = values.CastTo(DType::kBFloat16);
  }
  WriteSafetensors(scratch_.Path("model.safetensors"), file);
  const Model model = Load(Gpt2());
  EXPECT_THAT(model.warnings, IsEmpty());
  for (const auto& [name, values] : weights) {
    EXPECT_EQ(model.weights(name, Shard::Whole(values.shape())).ToDoubles(), values.ToDoubles());
  }
}

TEST_F(HuggingFaceTest, RefusesAMisspeltKeyWithTheRightOne) {
  for (const auto& [type, typed, meant] :
       {std::tuple{"gpt2", "n_layers", "n_layer"},
        {"gpt2", "N_HEAD", "n_head"},
        {"gpt2", "num_hidden_layer", "n_layer"},
        {"gpt2", "block_size", "n_positions"},
        {"llama", "n_layers", "num_hidden_layers"},
        {"llama", "hidden-size", "hidden_size"},
        {"llama", "intermidate_size", "intermediate_size"},
        {"llama", "n_kv_heads", "num_key_value_heads"},
        {"llama", "head_dims", "head_dim"},
        {"llama", "rope_thetha", "rope_theta"},
        {"llama", "rope_scalling", "rope_scaling"},
        {"llama", "tie_word_embedding", "tie_word_embeddings"}}) {
    const std::string config = fmt::format(R"({{"model_type": "{}", "{}": 2}})", type, typed);
    EXPECT_THAT([&] { Load(config); },
                IsRefusedWith(typed, fmt::format("did you mean \"{}\"?", meant)));
  }
  // None of these changes what is built.
  const std::string harmless = Gpt2(R"("n_ctx": 3, "num_labels": 3, "num_beams": 4, "n_layers": 5,
      "layer_norm_eps": 1e-5, "n_inner": null, "intermediate_size": 37)");
  EXPECT_EQ(Load(harmless).fingerprint, Load(Gpt2()).fingerprint);
}

TEST_F(HuggingFaceTest, WarnsOfWeightsThatGoUnused) {
  WriteSafetensors(scratch_.Path("model.safetensors"), PatternedWeights(Load(Gpt2())));
  EXPECT_THAT(Load(Gpt2(R"("n_layer": 1)")).warnings,
              ElementsAre(HasSubstr("does not use 'transformer.h.1.")));
}

TEST_F(HuggingFaceTest, KeepsAStoredHeadThatDiffersFromItsTiedEmbedding) {
  const Model tied = Load(Gpt2());
  std::map<std::string, Array> weights = PatternedWeights(tied);
  const Array head = weights["lm_head.weight"] =
      weights["transformer.wte.weight"].CastTo(DType::kFloat64);
  const std::string same = scratch_.Path("same.safetensors");
  WriteSafetensors(same, weights);
  head.values<double>().back() = 7;
  WriteSafetensors(scratch_.Path("model.safetensors"), weights);

  const Model model = Load(Gpt2());
  EXPECT_EQ(model.fingerprint, Load(Gpt2(R"("tie_word_embeddings": false)")).fingerprint);
  EXPECT_EQ(model.weights("lm_head.weight", Shard::Whole({11, 8})).ToDoubles(), head.ToDoubles());
  EXPECT_THAT(model.warnings, ElementsAre(HasSubstr("both are kept")));
  EXPECT_EQ(Load(Gpt2(), {.weights = same}).fingerprint, tied.fingerprint);
  EXPECT_EQ(Load(Gpt2(), {.weights = "random"}).fingerprint, tied.fingerprint);
  EXPECT_THAT([&] { SafetensorsWeights(scratch_.folder(), tied); },
              IsRefusedWith("'lm_head.weight' differs"));
}

TEST_F(HuggingFaceTest, WeightsInAnotherFormDoNotPassForNone) {
  for (const char* name : {"train.bin", "language_model_train.bin", "meta.pkl"})
    scratch_.Write(name, "tokens");
  WriteSafetensors(scratch_.Path("train.safetensors"),
                   {{"input_ids", Array(DType::kInt64, {1, 5})}});
  EXPECT_FALSE(Load(Gpt2()).weights);
  const auto read = [&] { Load(Gpt2()).weights("transformer.ln_f.bias", Shard::Whole({8})); };
  for (const char* name : {"original", "checkpoint-500"})
    std::filesystem::create_directory(scratch_.Path(name));
  for (const char* name :
       {"model.pt", "Q4_K.GGUF", "last.ckpt", "step_9.bin", "model.onnx", "a.safetensors",
        "model.safetensors.part", "pytorch_model.bin.index.json", "original/x.pth",
        "checkpoint-500/model.safetensors"}) {
    const std::string path = scratch_.Write(name, "PK\x03\x04");
    EXPECT_THAT(read, IsRefusedWith(name, "save_pretrained", "`weights=random`"));
    std::filesystem::remove(path);
  }
  WriteSafetensors(scratch_.Path("model.fp16.safetensors"), PatternedWeights(Load(Gpt2())));
  EXPECT_THAT(read, IsRefusedWith("model.fp16.safetensors", "rename it"));
}

TEST_F(HuggingFaceTest, UnreadableWeightsFailOnlyWhenAskedFor) {
  const auto read = [](const Model& model) {
    return [model] { model.weights("transformer.ln_f.bias", Shard::Whole({8})); };
  };
  scratch_.Write("pytorch_model.bin", "");
  EXPECT_THAT(read(Load(Gpt2())), IsRefusedWith("pytorch_model.bin", "save_pretrained"));
  scratch_.Write("model.safetensors", "version https://git-lfs.github.com/spec/v1\n");
  EXPECT_THAT(read(Load(Gpt2())), IsRefusedWith("model.safetensors", "git lfs pull"));
}

}  // namespace
}  // namespace partita
