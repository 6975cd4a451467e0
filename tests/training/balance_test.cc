#include <algorithm>
#include <cmath>
#include <filesystem>
#include <numeric>
#include <ranges>

#include "api/check.h"
#include "api/train.h"
#include "io/file.h"
#include "io/safetensors.h"
#include "ops_info/step/blocks.h"
#include "runtime/comm/local_world.h"
#include "tests/io/scratch.h"
#include "tests/support/arrays.h"
#include "tests/training/biased_model.h"
#include "tests/training/random_model.h"

namespace partita {
namespace {

using testing::HasSubstr;

constexpr int64_t kRows = BiasedModel::kRows;
constexpr int64_t kLength = BiasedModel::kLength;
constexpr int64_t kChoices = BiasedModel::kChoices;
constexpr double kWeight = 0.7;
constexpr double kRate = 0.125;

enum class Padding : uint8_t { kNone, kByMask, kByPositions };

// Each row has one real token fewer than the last, until none is left. Returns which are real.
std::vector<bool> Pad(Padding padding, Arrays& data) {
  std::vector<bool> is_real(kRows * kLength, true);
  if (padding == Padding::kNone) return is_real;
  std::vector<int64_t> marks(is_real.size());
  const std::span labels = data.at("labels").values<int64_t>();
  for (int64_t i = 0; i < std::ssize(marks); ++i) {
    const int64_t real = std::max<int64_t>(kLength - i / kLength, 0);
    const int64_t t = i % kLength;
    if (padding == Padding::kByMask) {
      marks[i] = is_real[i] = t >= kLength - real;
      continue;
    }
    is_real[i] = t < real;
    // The first token is a document of its own, which is real even without a label.
    marks[i] = t >= real ? t - real : std::max<int64_t>(t - 1, 0);
    labels[i] = t >= real ? kIgnoredLabel : t == real - 1 ? 1 : t == 0 ? kIgnoredLabel : labels[i];
  }
  data[padding == Padding::kByMask ? "attention_mask" : "position_ids"] =
      Array::FromInts({kRows, kLength}, marks);
  return is_real;
}

Scenario Balanced(Scenario scenario) {
  scenario.run.job.balance_loss = kWeight;
  scenario.run.job.balance_bias = kRate;
  return scenario;
}

struct Counted {
  std::vector<int64_t> load;
  double imbalance = 0;  // The mean over rows.
};

Counted Count(const Array& shares, const Array& ids, const std::vector<bool>& is_real) {
  const int64_t experts = shares.shape()[2];
  const std::vector<double> all_shares = shares.ToDoubles();
  const std::vector<int64_t> all_ids = ids.ToInts();
  Counted counted{std::vector<int64_t>(experts)};
  for (int64_t row = 0; row < kRows; ++row) {
    std::vector<double> choices(experts), sums(experts);
    double tokens = 0;
    for (int64_t i = row * kLength; i < (row + 1) * kLength; ++i) {
      if (!is_real[i]) continue;
      ++tokens;
      for (int64_t e = 0; e < experts; ++e) sums[e] += all_shares[i * experts + e];
      for (const int64_t id : std::span(&all_ids[i * kChoices], kChoices)) {
        ++choices[id];
        ++counted.load[id];
      }
    }
    for (int64_t e = 0; e < experts && tokens > 0; ++e)
      counted.imbalance += experts * (choices[e] / tokens) * (sums[e] / tokens) / kRows;
  }
  return counted;
}

// How far a step with this load must lower the biases.
Array FallOfBias(const std::vector<int64_t>& load) {
  const double even = std::reduce(load.begin(), load.end(), 0.0) / load.size();
  std::vector<double> falls;
  for (const int64_t tokens : load) falls.push_back(kRate * ((tokens > even) - (tokens < even)));
  return Array::FromDoubles({std::ssize(load)}, falls);
}

TEST(Balance, TheLossTheLoadAndTheBiasFollowTheRealTokens) {
  for (const Padding padding : {Padding::kNone, Padding::kByMask, Padding::kByPositions}) {
    SCOPED_TRACE(static_cast<int>(padding));
    const BiasedModel model{.has_documents = padding != Padding::kNone};
    Scenario scenario = model.ToTrain();
    const std::vector<bool> is_real = Pad(padding, scenario.data);
    scenario.keep_outputs = true;
    const Outcome plain = TrainAlone(scenario);
    const Outcome outcome = TrainAlone(Balanced(scenario));
    const RoutingReport routing = outcome.step().routing.value();
    double term = 0, fullest = 0, emptiest = 1;
    for (int layer = 0; layer < model.layers; ++layer) {
      const auto [load, imbalance] =
          Count(outcome.outputs[0][1 + 2 * layer], outcome.outputs[0][2 + 2 * layer], is_real);
      term += kWeight * imbalance / model.layers;
      const double even = 1.0 * std::ranges::count(is_real, true) * kChoices / model.experts;
      fullest = std::max(fullest, std::ranges::max(load) / even);
      emptiest = std::min(emptiest, std::ranges::min(load) / even);
      EXPECT_EQ(routing.loads[layer], load);
      EXPECT_EQ(plain.step().routing.value().loads[layer], load);
      const std::string bias = BiasedModel::Name(layer, "bias");
      EXPECT_TRUE(ArraysNear(outcome.Fall(bias), FallOfBias(load), 1e-12));
      EXPECT_TRUE(AllNear(plain.Fall(bias), 0));
    }
    EXPECT_NEAR(outcome.step().loss, plain.step().loss + term, 1e-12);
    EXPECT_NEAR(routing.balance_loss, term, 1e-12);
    EXPECT_NEAR(routing.fullest_expert, fullest, 1e-12);
    EXPECT_NEAR(routing.emptiest_expert, emptiest, 1e-12);
    EXPECT_EQ(routing.rounds, 0);
  }
}

// Ignored labels change the divisor of the cross-entropy, and must not change the term's.
TEST(Balance, TheGradientIsThatOfTheReportedLoss) {
  constexpr double kNudge = 1e-6;
  const std::string name = BiasedModel::Name(0, "router");
  for (const Padding padding : {Padding::kNone, Padding::kByMask}) {
    const auto train = [&](const Arrays& weights) {
      Scenario scenario = BiasedModel{.has_documents = padding != Padding::kNone}.ToTrain(weights);
      Pad(padding, scenario.data);
      return TrainAlone(Balanced(scenario));
    };
    const Outcome outcome = train({});
    const Array& start = outcome.initial_weights.at(name);
    for (const int64_t i : {0, 13, 47}) {
      const auto loss_at = [&](double nudge) {
        std::vector<double> values = start.ToDoubles();
        values[i] += nudge;
        return train({{name, Array::FromDoubles(start.shape(), values)}}).step().loss;
      };
      EXPECT_NEAR(outcome.Fall(name).ToDoubles()[i],
                  (loss_at(kNudge) - loss_at(-kNudge)) / (2 * kNudge), 1e-8);
    }
  }
}

TEST(Balance, DependsOnNoPlan) {
  for (int seed = 0; seed < 24; ++seed) {
    SCOPED_TRACE(fmt::format("seed {}", seed));
    const auto padding = static_cast<Padding>(seed % 3);
    Scenario scenario = Balanced(BiasedModel{.has_documents = seed % 3 > 0}.ToTrain());
    Pad(padding, scenario.data);
    scenario.run.job.clip = seed % 2;
    scenario.hyperparameters.learning_rate.peak = 0.3;
    scenario.steps = 2;
    scenario.reads_ahead = true;
    const Outcome alone = TrainAlone(scenario);
    const int ranks = 2 + seed % 7;
    scenario.run.planning.search = RandomSearchOptions(ranks, seed);
    scenario.run.planning.cluster = seed % 4 == 0 ? "cpu" : "h100";
    const Outcome outcome = TrainOn(scenario, ranks);
    EXPECT_TRUE(Agree(outcome, alone));
    for (const Outcome::Rank& rank : outcome.ranks)
      EXPECT_EQ(rank.steps[1].routing.value().loads, alone.step(1).routing.value().loads);
  }
}

TEST(Balance, AddsNoMessageBetweenStagesAndNoKindForEachLayer) {
  const auto step_of = [](int layers) {
    return LoadJob(Balanced(BiasedModel{layers, 6, true}.ToTrain()).run.job).step;
  };
  const StepGraph step = step_of(6);
  EXPECT_EQ(step.kinds.size(), step_of(3).kinds.size());
  EXPECT_GE(LayerBounds(step).size(), 6);
  const Plan plan =
      Place(step, {.meshes = {Mesh(), Mesh(), Mesh()}, .chunk_starts = {"2/*", "4/*"}});
  EXPECT_EQ(FindCrossings(step, plan).size(), 2);
}

TEST(Balance, AStoredPlanServesWithTheLossAndWithout) {
  const Scratch scratch;
  for (int seed = 0; seed < 6; ++seed) {
    SCOPED_TRACE(fmt::format("seed {}", seed));
    Scenario scenario = BiasedModel().ToTrain();
    scenario.run.job.balance_loss = kWeight * (seed % 2);
    const Job job = LoadJob(scenario.run.job);
    const PlanningOptions planning{.devices = 4, .search = RandomSearchOptions(4, seed)};
    const Plan plan = PlanJob(job, planning, ChooseCluster(planning)).plan;
    scenario.run.planning.plan_file = scratch.Write("plan", PlanText(job, plan));
    scenario.run.job.balance_loss = kWeight * (1 - seed % 2);
    EXPECT_TRUE(Agree(TrainOn(scenario, 4), TrainAlone(scenario)));
  }
}

TEST(Balance, TheBiasMovesOnceInAStepThatIsTakenAgain) {
  Scenario scenario = Balanced(BiasedModel().ToTrain());
  scenario.run.job.precision = DType::kFloat16;
  scenario.run.job.balance_loss = 1e3;
  const Outcome outcome = TrainOn(scenario, {.meshes = {LineOf(2)}, .microbatches = 2});
  EXPECT_GT(outcome.step().retries, 0);
  const std::vector<int64_t> load = outcome.step().routing.value().loads[1];
  EXPECT_EQ(std::reduce(load.begin(), load.end()), kRows * kLength * kChoices);
  EXPECT_TRUE(ArraysNear(outcome.Fall(BiasedModel::Name(1, "bias")), FallOfBias(load), 1e-6));
}

// Models from configs, through the library's own Train, Evaluate and Check.
class RoutedFolder : public testing::Test {
 protected:
  static constexpr const char* kBias = "model.layers.1.mlp.gate.e_score_correction_bias";
  static constexpr const char* kSizes = R"("vocab_size": 37, "hidden_size": 16,
      "intermediate_size": 12, "moe_intermediate_size": 6, "num_hidden_layers": 2,
      "num_attention_heads": 2, "num_key_value_heads": 2, "num_experts_per_tok": 2,
      "initializer_range": 0.3)";

  RoutedFolder() {
    std::filesystem::create_directory(Path("model"));
    UseConfig(R"("model_type": "deepseek_v3", "first_k_dense_replace": 1, "n_routed_experts": 8,
        "n_group": 2, "topk_group": 1, "q_lora_rank": 8, "kv_lora_rank": 8, "qk_nope_head_dim": 4,
        "qk_rope_head_dim": 4, "v_head_dim": 4)");
    job().model = {.batch = 4, .sequence = 16};
    run_.device = {.kind = DeviceOptions::Kind::kCpu, .threads = 1};
    WriteSafetensors(Path("data"), {{"input_ids", RandomArray({DType::kInt64, {8, 16}}, 1, 0, 36)},
                                    {"labels", RandomArray({DType::kInt64, {8, 16}}, 2, 0, 36)}});
  }

  void UseConfig(const std::string& settings) {
    job().load =
        ModelFile(scratch_.Write("model/config.json", fmt::format("{{{}, {}}}", settings, kSizes)));
  }
  std::string Path(const std::string& name) const { return scratch_.Path(name); }
  JobOptions& job() { return run_.job; }

  // Returns what it saved.
  Arrays TrainTo(int steps, int ranks, TrainOptions options = {}) {
    options.data = {{Path("data")}};
    options.steps = steps;
    options.hyperparameters = {.learning_rate = {0.01}, .epsilon = 1e-3};
    options.save_file = Path("saved.safetensors");
    RunLocalWorld(ranks, [&](World& world) {
      const TrainResult result =
          Train(Ranks(world, [&](auto line) { said_ += line; }), run_, options);
      if (world.rank() == 0) result_ = result;
    });
    Arrays saved;
    for (const auto& [name, stored] : ReadSafetensors(options.save_file))
      saved[name] = ReadArray(stored);
    return saved;
  }

  CheckpointOptions Resuming() const { return {.folder = Path("run"), .every = 1, .resume = true}; }

  const Scratch scratch_;
  RunOptions run_;
  TrainResult result_;
  std::string said_;
};

// Each checkpoint and each save rehearses a step, which must move nothing.
TEST_F(RoutedFolder, ResumesOnOtherRanksWithItsBiasAndItsSettings) {
  for (const bool adapts : {false, true}) {
    SCOPED_TRACE(adapts);
    std::filesystem::remove_all(Path("run"));
    if (adapts) job().model.lora.rank = 2;
    job().precision = DType::kFloat64;
    job().optimizer = OptimizerKind::kMuon;
    job().balance_loss = kWeight;
    job().balance_bias = kRate;
    run_.planning = {};
    const Arrays straight = TrainTo(3, 1, {.merge = adapts});
    const std::vector<double> bias = straight.at(kBias).ToDoubles();
    EXPECT_THAT(bias, testing::Each(testing::DoubleNear(0, 3 * kRate)));
    EXPECT_THAT(bias, testing::Contains(testing::Ne(0)));

    run_.planning.search.strategy = ParseStrategy("fsdp");
    TrainTo(2, 2, {.merge = adapts, .checkpoints = Resuming()});
    job().balance_loss.reset();
    job().balance_bias = 0;
    run_.planning.search.strategy = ParseStrategy("random:1");
    const Arrays resumed = TrainTo(3, 3, {.merge = adapts, .checkpoints = Resuming()});
    for (const auto& [name, values] : straight)
      EXPECT_TRUE(ArraysNear(resumed.at(name), values, 1e-6)) << name;
  }
}

TEST_F(RoutedFolder, AdaptersLeaveTheBiasUnlessAskedAndNoSaveLosesIt) {
  job().model.lora.rank = 2;
  job().balance_loss = kWeight;
  EXPECT_TRUE(AllNear(TrainTo(1, 1, {.merge = true}).at(kBias), 0));
  EXPECT_FALSE(TrainTo(1, 1).contains(kBias));
  const auto would_lose_it = testing::ThrowsMessage<SharedError>(
      HasSubstr(fmt::format("lose the training of '{}'", kBias)));
  job().balance_bias = kRate;
  EXPECT_THAT([&] { TrainTo(1, 1); }, would_lose_it);
  TrainTo(1, 1, {.merge = true, .checkpoints = Resuming()});
  job().balance_bias = 0;
  const TrainOptions without{.checkpoints = Resuming(), .given = {"balance-bias"}};
  EXPECT_THAT([&] { TrainTo(2, 1, without); }, would_lose_it);
}

TEST_F(RoutedFolder, EvaluationFollowsTheBiasAndLeavesOutTheBalancingLoss) {
  job().balance_loss = kWeight;
  job().balance_bias = kRate;
  run_.planning.search.strategy = ParseStrategy("fsdp");
  TrainTo(2, 2, {.eval_paths = {Path("data")}, .metrics_file = Path("metrics")});
  EXPECT_THAT(said_, HasSubstr("transformers pools all rows and layers"));
  EXPECT_THAT(ReadTextFile(Path("metrics"), 1 << 20),
              testing::ContainsRegex(R"("balance_loss": 1\..*"fullest_expert": .*"rounds": 0)"));
  job().balance_loss = 0;
  run_.planning = {};
  run_.weights = Path("saved.safetensors");
  RunLocalWorld(1, [&](World& world) {
    EXPECT_NEAR(Evaluate(Ranks(world), run_, {{Path("data")}}).loss,
                result_.evaluation.value().loss, 1e-5);
  });
}

TEST_F(RoutedFolder, CheckFollowsRoutesThatRoundingFlips) {
  job().balance_loss = kWeight;
  job().model.sequence = 64;
  for (const DType precision : {DType::kFloat32, DType::kBFloat16}) {
    job().precision = precision;
    RunLocalWorld(2, [&](World& world) {
      const CheckReport report = Check(Ranks(world), run_);
      if (world.rank() > 0) return;
      for (const Verdict& verdict : report.verdicts) {
        EXPECT_FALSE(verdict.first_mismatch)
            << verdict.configuration << ": "
            << verdict.first_mismatch.value_or(Difference()).tensor;
        EXPECT_EQ(verdict.worst_with_other_branches.has_value(), IsHalf(precision));
      }
    });
  }
}

TEST_F(RoutedFolder, WhatCannotBeBalancedIsRefused) {
  const auto load = [&] { return LoadJob(job()); };
  job().balance_bias = -1;
  EXPECT_THAT(load, IsRefusedWith("`balance-bias` is -1"));
  job().balance_bias = kRate;
  UseConfig(R"("model_type": "qwen3_moe", "num_experts": 4, "output_router_logits": true,
      "router_aux_loss_coef": 0.02)");
  EXPECT_THAT(load, IsRefusedWith("its routers have no bias"));
  job().balance_bias = 0;
  EXPECT_EQ(BalanceLossOf(load()), 0.02);
  job().balance_loss = 0;
  EXPECT_EQ(load().step.routers.at(0).imbalance, kNone);

  job() = Scenario([](GraphBuilder& b) { b.Output(Dense(FloatInput(b, {2, 3}), "a", 3)); }).run.job;
  job().balance_loss = kWeight;
  EXPECT_THAT(load, IsRefusedWith("no routed experts to balance; leave out `balance-loss`"));
}

}  // namespace
}  // namespace partita
