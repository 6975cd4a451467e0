#include <cmath>
#include <filesystem>
#include <fstream>

#include "api/check.h"
#include "api/train.h"
#include "frontend/lora/adapters.h"
#include "frontend/weights.h"
#include "io/safetensors.h"
#include "runtime/comm/local_world.h"
#include "tests/io/scratch.h"
#include "tests/support/arrays.h"
#include "tests/training/scenario.h"

namespace partita {
namespace {

namespace fs = std::filesystem;
using testing::ElementsAre;
using testing::HasSubstr;

constexpr const char* kLlama = R"({"model_type": "llama", "vocab_size": 37, "hidden_size": 16,
    "intermediate_size": 22, "num_hidden_layers": 2, "num_attention_heads": 4,
    "num_key_value_heads": 2, "tie_word_embeddings": true, "initializer_range": 0.3})";
constexpr const char* kQuery = "model.layers.1.self_attn.q_proj";

Arrays ReadAll(const std::string& path) {
  Arrays arrays;
  for (const auto& [name, stored] : ReadSafetensors(path)) arrays[name] = ReadArray(stored);
  return arrays;
}

class Lora : public testing::Test {
 protected:
  Lora() {
    fs::create_directory(Path("base"));
    fs::create_directory(Path("adapter"));
    scratch_.Write("base/config.json", kLlama);
    job().load = ModelFile(Path("base"));
    job().model = {.batch = 4, .sequence = 6};
    WriteBase(1);
    WriteSafetensors(Path("data"), {{"input_ids", RandomArray({DType::kInt64, {8, 6}}, 1, 0, 36)},
                                    {"labels", RandomArray({DType::kInt64, {8, 6}}, 2, 0, 36)}});
    lora().rank = 3;
    scenario_.steps = 3;  // A has no gradient until B has moved.
  }

  std::string Path(const std::string& name) const { return scratch_.Path(name); }
  JobOptions& job() { return scenario_.run.job; }
  LoraOptions& lora() { return job().model.lora; }

  void WriteBase(uint64_t seed, const std::string& file = "base/model.safetensors") {
    const Model model = job().load(job().model);
    Arrays weights;
    for (const StoredTensorNote& note : model.stored)
      weights[note.name] = RandomWeights(model, seed)(note.name, Shard::Whole(note.shape));
    WriteSafetensors(Path(file), weights);
  }

  std::vector<std::string> AdaptedModules() {
    const Model model = LoadAdaptedModel(job(), job().model);
    std::vector<std::string> modules;
    for (const Adapter& adapter : model.adapters->all) modules.push_back(adapter.layer.module);
    return modules;
  }

  // A folder with an adapter of rank 2 on the last query, and further settings.
  void WriteAdapter(const std::string& settings, Arrays more = {}) {
    scratch_.Write("adapter/adapter_config.json",
                   R"({"peft_type": "LORA", "r": 2, "target_modules": ["1.self_attn.q_proj"])" +
                       (settings.empty() ? "" : ", " + settings) + "}");
    more[PeftName(kQuery, "lora_A")] = Filled({2, 16}, 1);
    more[PeftName(kQuery, "lora_B")] = Filled({16, 2}, 1);
    WriteSafetensors(Path("adapter/adapter_model.safetensors"), more);
    lora() = {.folder = Path("adapter")};
  }

  void TrainTo(int steps, int ranks, TrainOptions options) {
    options.data = {{Path("data")}};
    options.steps = steps;
    options.hyperparameters.learning_rate.peak = 0.1;
    RunLocalWorld(ranks, [&](World& world) { Train(Ranks(world), scenario_.run, options); });
  }

  CheckpointOptions Resuming() const { return {.folder = Path("run"), .resume = true}; }

  static auto Fails(const std::string& reason) {
    return testing::ThrowsMessage<SharedError>(HasSubstr(reason));
  }

  const Scratch scratch_;
  Scenario scenario_{nullptr};
};

TEST_F(Lora, AdaptsAllButTheHeadAndKeepsTheBasesOperatorsAndBlocks) {
  EXPECT_EQ(AdaptedModules().size(), 2 * 7);
  const auto blocks_by_name = [&] {
    std::map<std::string, int> blocks;
    for (const Operator& op : LoadJob(job()).step.operators) blocks[op.name] = op.block;
    return blocks;
  };
  const std::map<std::string, int> adapted = blocks_by_name();
  lora() = {};
  EXPECT_THAT(adapted, testing::IsSupersetOf(blocks_by_name()));
}

TEST_F(Lora, TargetsGoByTheEndOfAModulesOrAWeightsName) {
  for (const char* target : {"1.*.q_proj", "*1.self_attn.q*", "layers.1.self_attn.q_proj.weight"}) {
    lora().targets = {target};
    EXPECT_THAT(AdaptedModules(), ElementsAre(kQuery)) << target;
  }
  lora().targets = {"lm_head"};
  EXPECT_THAT(AdaptedModules(), ElementsAre("lm_head"));
  lora().targets = {"query"};
  EXPECT_THAT([&] { AdaptedModules(); }, IsRefusedWith("'query' matches no linear", "q_proj"));
  lora() = {.alpha = 2};
  EXPECT_THAT([&] { LoadJob(job()); }, IsRefusedWith("`lora-alpha` is for adapters"));
}

TEST_F(Lora, AnyFrontendsLayersAreFoundInItsGraph) {
  scenario_ = Scenario([](GraphBuilder& b) {
    const Value shared = b.Parameter("shared", {5, 5});
    const Value x = MatMul(Unary("Tanh", MatMul(FloatInput(b, {4, 5}), shared)), shared);
    const Value scores = MatMul(x, b.Parameter("router.weight", {5, 2}));
    const Value gated = x * GatherElements(scores, TopIndices(scores, 1, 1), 1);
    const Value turned = Einsum("oi,bi->ob", {b.Parameter("first.weight", {6, 5}), gated});
    b.Output(Einsum("ob,oc->bc", {turned, b.Parameter("head.weight", {6, 3})}));
  });
  lora().rank = 1;
  scenario_.steps = 2;
  EXPECT_THAT(AdaptedModules(), ElementsAre("shared", "first"));
  EXPECT_TRUE(Agree(TrainOn(scenario_, 2), TrainAlone(scenario_)));
}

TEST_F(Lora, StartsAsPeftDoes) {
  lora().rank = 64;
  const Model model = LoadAdaptedModel(job(), job().model);
  const WeightReader weights = WithAdapterWeights(model, model.weights, 3);
  EXPECT_TRUE(AllNear(weights(PeftName(kQuery, "lora_B"), Shard::Whole({16, 64})), 0));
  const std::vector<double> down =
      weights(PeftName(kQuery, "lora_A"), Shard::Whole({64, 16})).ToDoubles();
  EXPECT_THAT(down, testing::Each(testing::DoubleNear(0, 0.25 + 1e-6)));
  EXPECT_NEAR(std::ranges::count_if(down, [](double x) { return x > 0.125; }), 256, 50);
  EXPECT_NEAR(std::ranges::count_if(down, [](double x) { return x < -0.125; }), 256, 50);
}

TEST_F(Lora, EveryPlanTrainsTheSameAdaptersAndNothingElse) {
  lora().dropout = 0.25;
  for (const OptimizerKind optimizer : {OptimizerKind::kSgd, OptimizerKind::kMuon}) {
    job().optimizer = optimizer;
    scenario_.hyperparameters = {.learning_rate = {0.05}, .epsilon = 1e-3};
    const Outcome alone = TrainAlone(scenario_);
    for (const auto& [name, values] : alone.weights)
      EXPECT_EQ(AllNear(alone.Fall(name), 0), !name.starts_with("base_model.")) << name;
    for (const auto& [ranks, strategy] : {std::pair(2, "fsdp"),
                                          {2, "grid:tp=2"},
                                          {4, "grid:pp=2,tp=2,sp=1"},
                                          {2, "grid:tp=2,sp=1,tp-overlap=1"},
                                          {3, "random:1"}}) {
      Scenario planned = scenario_;
      planned.run.planning.search.strategy = ParseStrategy(strategy);
      EXPECT_TRUE(Agree(TrainOn(planned, ranks), alone, 1e-8)) << strategy;
    }
  }
}

TEST_F(Lora, FrozenWeightsAreHeldOnceAndShardedByFsdp) {
  job().precision = DType::kBFloat16;
  job().optimizer = OptimizerKind::kAdamW;
  scenario_.steps = 1;
  scenario_.run.planning.search.strategy = ParseStrategy("fsdp");
  const Outcome outcome = TrainOn(scenario_, 2);
  const Program& program = outcome.ranks[0].program;
  int frozen = 0;
  for (const ParameterBuffers& buffers : program.parameters) {
    const Tensor& tensor = outcome.job.step.tensor(buffers.tensor);
    if (tensor.trainable || tensor.shape.size() < 2) continue;
    ++frozen;
    const int64_t half = (tensor.shape[0] + 1) / 2 * tensor.shape[1];
    EXPECT_EQ(program.buffers[buffers.storage].bytes, 2 * half) << tensor.name;
    EXPECT_EQ(buffers.master, kNone) << tensor.name;
    EXPECT_THAT(buffers.moments, testing::IsEmpty()) << tensor.name;
  }
  EXPECT_EQ(frozen, 1 + 2 * 7);
}

TEST_F(Lora, PassTheCheckOfPlansInFloat32) {
  job().precision = DType::kFloat32;
  const auto solo = MakeSoloWorld();
  EXPECT_TRUE(Check(Ranks(*solo), scenario_.run, {}).passed);
}

TEST_F(Lora, MergesIntoTheUnroundedBase) {
  job().precision = DType::kBFloat16;
  lora() = {.rank = 4, .alpha = 3, .targets = {kQuery}, .rank_stabilized = true};
  TrainTo(2, 2, {.save_file = Path("adapter")});
  lora() = {.folder = Path("adapter")};
  TrainTo(0, 2, {.save_file = Path("merged.safetensors"), .merge = true});

  Arrays expected = ReadAll(Path("base/model.safetensors"));
  const Arrays adapter = ReadAll(Path("adapter/adapter_model.safetensors"));
  ASSERT_EQ(adapter.size(), 2);
  const std::vector<double> down = adapter.at(PeftName(kQuery, "lora_A")).ToDoubles();
  const std::vector<double> up = adapter.at(PeftName(kQuery, "lora_B")).ToDoubles();
  const std::string query = std::string(kQuery) + ".weight";
  std::vector<double> weight = expected[query].ToDoubles();
  for (int i = 0; i < 16 * 16; ++i) {
    for (int r = 0; r < 4; ++r) weight[i] += 1.5 * up[i / 16 * 4 + r] * down[r * 16 + i % 16];
  }
  EXPECT_FALSE(ArraysNear(Array::FromDoubles({16, 16}, weight), expected[query], 1e-4));
  expected[query] = Array::FromDoubles({16, 16}, weight, DType::kFloat32);
  const Arrays merged = ReadAll(Path("merged.safetensors"));
  ASSERT_EQ(merged.size(), expected.size());
  for (const auto& [name, values] : expected)
    EXPECT_TRUE(ArraysNear(merged.at(name), values, name == query ? 1e-7 : 0)) << name;
}

TEST_F(Lora, ACheckpointFindsItsBaseAgainAndRefusesAnother) {
  WriteBase(2, "other.safetensors");
  for (const std::string& source : {std::string(), Path("other.safetensors"), {"random"}}) {
    SCOPED_TRACE(source);
    fs::remove_all(Path("run"));
    lora().rank = 3;
    scenario_.run.weights = source;
    scenario_.run.seed = 5;
    TrainTo(3, 1, {.save_file = Path("unbroken.safetensors"), .merge = true});
    TrainTo(2, 2, {.checkpoints = Resuming()});
    for (const auto& [name, stored] :
         ReadSafetensors(Path("run/step-00000002/rank-00000.safetensors"))) {
      EXPECT_THAT(name, HasSubstr(".lora_"));
    }
    lora() = {};
    scenario_.run.weights.clear();
    scenario_.run.seed = 0;
    TrainTo(3, 3,
            {.save_file = Path("resumed.safetensors"), .merge = true, .checkpoints = Resuming()});
    const Arrays resumed = ReadAll(Path("resumed.safetensors"));
    for (const auto& [name, values] : ReadAll(Path("unbroken.safetensors")))
      EXPECT_TRUE(ArraysNear(resumed.at(name), values, 1e-6)) << name;

    scenario_.run.weights = Path(source.empty() ? "other.safetensors" : "base");
    EXPECT_THAT([&] { TrainTo(4, 2, {.checkpoints = Resuming()}); }, Fails("the base has changed"));
  }
}

TEST_F(Lora, ARunThatMergesOverItsBaseCanStillResume) {
  TrainTo(2, 1, {.save_file = Path("unbroken.safetensors"), .merge = true});
  for (const int steps : {1, 2})
    TrainTo(steps, 2, {.save_file = Path("base"), .merge = true, .checkpoints = Resuming()});
  const Arrays merged = ReadAll(Path("base/model.safetensors"));
  for (const auto& [name, values] : ReadAll(Path("unbroken.safetensors")))
    EXPECT_TRUE(ArraysNear(merged.at(name), values, 1e-6)) << name;
}

TEST_F(Lora, NoMergeTakesItsBaseFromTheLastCheckpoint) {
  TrainTo(1, 1, {.checkpoints = Resuming()});
  const TrainOptions merging{.save_file = Path("base"), .merge = true, .checkpoints = Resuming()};
  EXPECT_THAT([&] { TrainTo(1, 2, merging); }, Fails("keeps only their checksums"));
  for (const int steps : {2, 2, 3}) TrainTo(steps, 2, merging);
}

TEST_F(Lora, ABaseThatChangesDuringTheRunIsNotMerged) {
  job().precision = DType::kBFloat16;
  const auto overwrite = [&] {
    std::fstream(Path("base/model.safetensors")).seekp(-4, std::ios::end).write("\1\2\3\4", 4);
    return false;
  };
  // The file ends in a norm, which bf16 leaves on the device, so put the embedding there.
  const Arrays base = ReadAll(Path("base/model.safetensors"));
  std::vector<SafetensorsWriter::Entry> entries;
  for (const auto& [name, values] : base)
    entries.insert(entries.begin(), {name, values.dtype(), values.shape()});
  SafetensorsWriter writer(Path("base/model.safetensors"), entries);
  for (const auto& [name, values] : base) writer.Append(name, values);
  writer.Commit();
  const TrainOptions options{
      .save_file = Path("merged.safetensors"), .merge = true, .should_stop = overwrite};
  EXPECT_THAT([&] { TrainTo(1, 1, options); },
              Fails("'model.embed_tokens.weight' has changed since the run read it"));
  EXPECT_FALSE(fs::exists(options.save_file));
  EXPECT_TRUE(fs::exists(options.save_file + ".checkpoint/step-00000001"));
}

TEST_F(Lora, NoSaveLosesOrHidesAnything) {
  const auto save = [&](const std::string& name, bool merge = false) {
    return [=, this] { TrainTo(1, 1, {.save_file = Path(name), .merge = merge}); };
  };
  WriteAdapter("");
  EXPECT_THAT(save("base"), Fails("it holds a model"));
  EXPECT_THAT(save("base/model.safetensors"), Fails("would replace an input"));
  EXPECT_THAT(save("adapter", true), Fails("it holds an adapter"));
  save("adapter")();
  EXPECT_THAT(AdaptedModules(), ElementsAre(kQuery));
  lora() = {.rank = 2, .alpha = 1};
  EXPECT_THAT(save("adapter/adapter_model.safetensors"), Fails("still describe the old adapters"));
  job().model.unfreeze = {"model.norm.weight"};
  EXPECT_THAT(save("new"), Fails("would lose the training of 'model.norm.weight'"));
  lora() = {.rank = 2, .targets = {"lm_head"}};
  EXPECT_THAT(save("new", true), Fails("would change all that reads 'model.embed_tokens.weight'"));
  lora() = {};
  EXPECT_THAT(save("new", true), Fails("`merge` is for adapters"));
  EXPECT_FALSE(fs::exists(Path("new")));
}

TEST_F(Lora, AFoldersSettingsAreFollowed) {
  for (const char* settings :
       {R"("a_future_key": null, "another": false, "use_dora": false, "loftq_config": {})",
        R"("target_modules": "(?!.*\\.0\\.).*q_proj")",
        R"("target_modules": ["q_proj"], "layers_to_transform": 1)",
        R"("target_modules": ["q_proj"], "layers_to_transform": [1], "layers_pattern": "layers")",
        R"("target_modules": ["q_proj"], "exclude_modules": ["0.self_attn.q_proj"])",
        R"x("target_modules": "ALL-LINEAR", "exclude_modules": ".*(0\\..*|[^q]_proj)")x",
        R"("r": 5, "rank_pattern": {"q_proj": 2, ".*": 7})"}) {
    WriteAdapter(settings);
    EXPECT_THAT(AdaptedModules(), ElementsAre(kQuery)) << settings;
  }
  WriteAdapter("", {{PeftName("tower.q_proj", "lora_A"), Filled({2, 3}, 1)},
                    {PeftName("tower.q_proj", "lora_B"), Filled({3, 2}, 0)}});
  EXPECT_THAT(LoadJob(job()).warnings, ElementsAre(HasSubstr("1 of its adapters are zero")));
}

TEST_F(Lora, WhatAFolderHasThatIsNotFollowedIsRefusedByName) {
  for (const auto& [key, value] : {std::pair("use_dora", "true"),
                                   {"modules_to_save", R"(["lm_head"])"},
                                   {"bias", R"("all")"},
                                   {"init_lora_weights", R"("pissa")"},
                                   {"velora_config", "{}"},
                                   {"a_future_key", "3"},
                                   {"peft_type", R"("IA3")"},
                                   {"task_type", R"("SEQ_CLS")"},
                                   {"r", "0"},
                                   {"lora_alpha", R"("8")"},
                                   {"lora_dropout", "1"},
                                   {"rank_pattern", R"({"(": 2})"},
                                   {"layers_to_transform", "[-1]"},
                                   {"target_modules", "null"},
                                   {"target_modules", R"(["query"])"}}) {
    WriteAdapter(fmt::format(R"("{}": {})", key, value));
    EXPECT_THAT([&] { AdaptedModules(); }, IsRefusedWith(fmt::format(R"("{}")", key)));
  }
  WriteAdapter(R"("r": 3)");
  EXPECT_THAT([&] { AdaptedModules(); }, IsRefusedWith("need floats of shape [3,16]"));
  WriteAdapter(R"("target_modules": ["q_proj"])");
  EXPECT_THAT([&] { AdaptedModules(); }, IsRefusedWith("lacks 'base_model.model.model.layers.0"));
  WriteAdapter("", {{"base_model.model.lm_head.weight", Filled({37, 16}, 1)}});
  EXPECT_THAT([&] { AdaptedModules(); }, IsRefusedWith("holds", "lm_head.weight"));
  WriteAdapter("", {{PeftName(kQuery, "base_layer"), Filled({16, 16}, 1)}});
  EXPECT_THAT([&] { TrainTo(1, 1, {}); }, Fails("give the adapter's own base"));
  lora().rank = 4;
  EXPECT_THAT([&] { AdaptedModules(); }, IsRefusedWith("`lora` differs"));
}

}  // namespace
}  // namespace partita
