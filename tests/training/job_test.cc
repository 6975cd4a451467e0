#include <cmath>
#include <cstring>

#include "api/save.h"
#include "io/safetensors.h"
#include "runtime/comm/local_world.h"
#include "tests/io/scratch.h"
#include "tests/training/scenario.h"

namespace partita {
namespace {

using testing::DoubleNear;
using testing::HasSubstr;
using testing::Pointwise;

void BuildTwoLayers(GraphBuilder& b) {
  b.Output(Dense(Unary("Tanh", Dense(FloatInput(b, {8, 5}), "a", 6)), "b", 3));
}

TEST(Job, AFrozenTensorHasNoGradientStateOrTraffic) {
  Scenario scenario([](GraphBuilder& b) {
    const Value x = Dense(FloatInput(b, {8, 2}), "a", 4);
    b.Output(MatMul(x, b.Parameter("frozen", {4, 5000}, /*trainable=*/false)));
  });
  scenario.run.job.optimizer = JobOptions::Optimizer::kAdamW;
  const Outcome outcome = TrainOn(scenario, {.meshes = {LineOf(2)}, .microbatches = 2});
  EXPECT_TRUE(AllNear(outcome.Fall("frozen"), 0, 0));
  const int64_t share = outcome.weights.at("frozen").bytes() / 10;
  const Program& program = outcome.ranks[0].program;
  EXPECT_LT(program.memory[static_cast<int>(MemoryKind::kOptimizer)], share);
  EXPECT_LT(program.memory[static_cast<int>(MemoryKind::kGradients)], share);
  for (const Segment& segment : program.segments) {
    for (const Step& step : segment.steps) {
      const auto* traffic = std::get_if<TrafficStep>(&step.action);
      EXPECT_TRUE(traffic == nullptr || traffic->Bytes() < share);
    }
  }
}

TEST(Job, ReadingTheNextBatchAheadChangesNothing) {
  Scenario scenario(
      [](GraphBuilder& b) { b.Output(Dense(Dropout(FloatInput(b, {4, 5}), 0.5, 0), "a", 3)); });
  scenario.steps = 3;
  // New rows in each step, then the same rows under new masks.
  for (const Arrays& data : {Arrays(), Arrays{{"x", Counting({4, 5})},
                                              {"labels", Array::FromInts({4}, {0, 1, 2, 0})}}}) {
    scenario.data = data;
    Scenario ahead = scenario;
    ahead.reads_ahead = true;
    EXPECT_TRUE(
        Agree(TrainOn(ahead, {.meshes = {LineOf(2)}, .microbatches = 2}), TrainAlone(scenario)));
  }
}

TEST(Job, ALargeTensorIsSavedInSlabsFromAnyShards) {
  // The rows are 3 x 700, so a shard may be strided, and slabs end inside shards.
  Scenario scenario(
      [](GraphBuilder& b) {
        const Value weight = Reshape(b.Parameter("w", {2100, 1100}), {3, 700, 1100});
        b.Output(Einsum("bk,gnk->bgn", {FloatInput(b, {2, 1100}), weight}));
      },
      LossKind::kMse);
  scenario.run.job.precision = DType::kFloat32;
  const Array expected = LoadJob(scenario.run.job)
                             .model.weights("w", Shard::Whole({2100, 1100}))
                             .CastTo(DType::kFloat32);
  const Scratch scratch;
  for (const char* strategy : {"fsdp", "random:1", "random:2", "random:3"}) {
    scenario.run.planning.search.strategy = ParseStrategy(strategy);
    RunLocalWorld(4, [&](World& world) {
      const Ranks ranks(world);
      Session session(ranks, scenario.run, {});
      SaveWeights(session, scratch.Path("saved"), expected.dtype());
    });
    const Array saved = ReadArray(ReadSafetensors(scratch.Path("saved")).at("w"));
    EXPECT_EQ(std::memcmp(saved.data(), expected.data(), expected.bytes()), 0) << strategy;
  }
}

TEST(Job, NoDecaySparesOnlyWhatItMatches) {
  Scenario scenario([](GraphBuilder& b) { b.Output(Dense(FloatInput(b, {2, 2}), "a", 2) * 0); },
                    LossKind::kMse, {{"a.weight", Filled({2, 2}, 1)}, {"a.bias", Filled({2}, 1)}});
  scenario.hyperparameters.weight_decay = 0.25;
  scenario.run.job.no_decay = {"*.bias"};
  for (const auto optimizer : {JobOptions::Optimizer::kSgd, JobOptions::Optimizer::kAdamW}) {
    scenario.run.job.optimizer = optimizer;
    const Outcome outcome = TrainOn(scenario, {{LineOf(2)}});
    EXPECT_TRUE(AllNear(outcome.weights.at("a.weight"), 0.75));
    EXPECT_TRUE(AllNear(outcome.weights.at("a.bias"), 1));
  }
  scenario.run.job.no_decay = {"norm*"};
  EXPECT_THAT([&] { LoadJob(scenario.run.job); }, IsRefusedWith("'norm*' matches no parameter"));
}

TEST(Job, LabelSmoothingSpansAllRanksClasses) {
  Scenario scenario(
      [](GraphBuilder& b) { b.Output(FloatInput(b, {1, 3}) + b.Parameter("w", {3})); },
      LossKind::kCrossEntropy, {{"w", Filled({3}, 0)}});
  scenario.data = {{"x", Counting({1, 3})}, {"labels", Array::FromInts({1}, {2})}};
  scenario.run.job.loss.label_smoothing = 0.25;
  const double log_sum = std::log(1 + std::exp(1) + std::exp(2));
  EXPECT_NEAR(TrainOn(scenario, {{LineOf(2)}, {{"loss/*CrossEntropySums", 0, 1}}}).step().loss,
              0.75 * (log_sum - 2) + 0.25 * (log_sum - 1), 1e-12);
}

TEST(Job, AModelMayHaveSeveralInputsAndOutputsAndItsOwnLoss) {
  Scenario scenario(
      [](GraphBuilder& b) {
        const Value left = Dense(FloatInput(b, {6, 4}), "a", 3);
        const Value right = Dense(b.Input("y", DType::kFloat32, {6, 2}), "b", 3);
        const Value scores = Einsum("id,jd->ij", {left, right});  // A contrastive loss.
        b.Output(ReduceMean(CrossEntropy(scores, Iota(b, 6)), {0}));
        b.Output(left);
        b.Output(right);
      },
      LossKind::kModel);
  scenario.keep_outputs = true;
  scenario.steps = 2;
  const Outcome alone = TrainAlone(scenario);
  ASSERT_EQ(alone.outputs[0].size(), 3);
  EXPECT_TRUE(AllNear(alone.outputs[0][0], alone.step().loss));
  for (int seed = 0; seed < 6; ++seed) {
    scenario.run.planning.search = {.strategy = ParseStrategy(fmt::format("random:{}", seed)),
                                    .stages = 1 + seed % 2};
    EXPECT_TRUE(Agree(TrainOn(scenario, 4), alone)) << seed;
  }
}

TEST(Job, Float16TakesAStepAgainOnAllRanksWhereOneOverflows) {
  Scenario scenario(
      [](GraphBuilder& b) {
        const Value x = MatMul(FloatInput(b, {2, 1}), b.Parameter("first", {1, 1}));
        const GraphBuilder::Scope scope(b, "late");
        b.Output(MatMul(x, b.Parameter("second", {1, 1})));
      },
      LossKind::kMse, {{"first", Filled({1, 1}, 1.0 / 1024)}, {"second", Filled({1, 1}, 1)}});
  // Only the first stage's gradient from the second row overflows: 12 * 2^16 needs four halvings.
  scenario.data = {{"x", Array::FromDoubles({2, 1}, {0, 1024})},
                   {"labels", Array::FromDoubles({2, 1}, {0, 1 - 12.0 / 1024})}};
  scenario.run.job.precision = DType::kFloat16;
  const Outcome outcome =
      TrainOn(scenario, {.meshes = {LineOf(2), LineOf(2)}, .chunk_starts = {"late/*"}});
  for (const Outcome::Rank& rank : outcome.ranks) EXPECT_EQ(rank.steps[0].retries, 4);
  EXPECT_TRUE(AllNear(outcome.Fall("first"), 12, 1e-6));
  EXPECT_TRUE(AllNear(outcome.Fall("second"), 12.0 / 1024, 1e-6));
}

TEST(Job, ALossThatIsNotFiniteEndsTraining) {
  const Scenario scenario(BuildTwoLayers, LossKind::kMse, {{"b.bias", Filled({3}, INFINITY)}});
  EXPECT_THAT([&] { TrainOn(scenario, {{LineOf(2)}}); },
              testing::ThrowsMessage<SharedError>(HasSubstr("step 1: the loss is not finite")));
}

TEST(Job, RandomWeightsDependOnTheSeedAndNotOnThePlan) {
  Scenario scenario(BuildTwoLayers);
  scenario.run.weights = "random";
  scenario.run.seed = 7;
  scenario.steps = 0;
  const Outcome alone = TrainAlone(scenario);
  for (const char* strategy : {"fsdp", "grid:tp=4", "random:1", "random:2"}) {
    scenario.run.planning.search.strategy = ParseStrategy(strategy);
    EXPECT_TRUE(Agree(TrainOn(scenario, 4), alone, 0)) << strategy;
  }
  scenario.run.seed = 8;
  EXPECT_FALSE(Agree(TrainAlone(scenario), alone));
}

TEST(Job, TheLearningRateFollowsItsSchedule) {
  const auto rates = [](const LearningRate& rate) {
    Scenario scenario(BuildTwoLayers);
    scenario.hyperparameters.learning_rate = rate;
    scenario.steps = 6;
    const Outcome outcome = TrainAlone(scenario);
    std::vector<double> seen;
    for (const StepReport& report : outcome.ranks[0].steps) seen.push_back(report.learning_rate);
    return seen;
  };
  const auto are = [](const std::vector<double>& all) { return Pointwise(DoubleNear(1e-12), all); };
  using enum LearningRate::Decay;
  EXPECT_THAT(rates({1, kConstant, 4}), are({0.25, 0.5, 0.75, 1, 1, 1}));
  EXPECT_THAT(rates({1, kLinear, 2}), are({0.5, 1, 1, 0.75, 0.5, 0.25}));
  EXPECT_THAT(rates({1, kCosine, 0, 3, 0.2}), are({1, 0.8, 0.4, 0.2, 0.2, 0.2}));
}

// The error's norm over the expected norm, for all parameters together.
double RelativeErrorOfFall(const Outcome& actual, const Outcome& expected) {
  double error = 0;
  for (const auto& [name, weights] : expected.weights) {
    const std::vector<double> got = actual.Fall(name).ToDoubles();
    const std::vector<double> right = expected.Fall(name).ToDoubles();
    for (size_t i = 0; i < got.size(); ++i) error += std::pow(got[i] - right[i], 2);
  }
  return std::sqrt(error) / expected.step().gradient_norm;
}

TEST(Job, HuggingFaceModelsHaveFloat64sGradients) {
  const Scratch scratch;
  for (const char* config :
       {R"({"model_type": "gpt2", "vocab_size": 37, "n_positions": 8, "n_embd": 16, "n_layer": 2,
            "n_head": 4})",
        R"({"model_type": "llama", "vocab_size": 37, "hidden_size": 16, "intermediate_size": 22,
            "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2})"}) {
    Scenario scenario(nullptr);
    scenario.run.job.load = ModelFile(scratch.Write("config.json", config));
    scenario.run.job.model = {.batch = 4, .sequence = 7};
    const Outcome exact = TrainAlone(scenario);
    for (const auto& [precision, tolerance] :
         {std::pair{DType::kFloat64, 1e-12}, {DType::kFloat32, 1e-5}, {DType::kBFloat16, 2e-2}}) {
      for (const char* strategy : {"fsdp", "grid:tp=2,pp=2,sp=1", "grid:dp=2,cp=2,zero=1"}) {
        scenario.run.job.precision = precision;
        scenario.run.planning.search.strategy = ParseStrategy(strategy);
        EXPECT_LT(RelativeErrorOfFall(TrainOn(scenario, 4), exact), tolerance)
            << NameOfPrecision(precision) << ", " << strategy << ", " << config;
      }
    }
  }
}

}  // namespace
}  // namespace partita
