// tests/python/muon_test.py holds Muon to PyTorch's.

#include <algorithm>
#include <cmath>
#include <numeric>

#include "ops_info/op_info.h"
#include "ops_info/step/parameter_groups.h"
#include "ops_info/step/update_kind.h"
#include "tests/io/scratch.h"
#include "tests/support/arrays.h"
#include "tests/training/biased_model.h"
#include "tests/training/random_model.h"
#include "tests/training/scenario.h"

namespace partita {
namespace {

using testing::ElementsAre;
using testing::UnorderedElementsAre;

constexpr const char* kLlama = R"({"model_type": "llama", "vocab_size": 37, "hidden_size": 16,
    "intermediate_size": 22, "num_hidden_layers": 2, "num_attention_heads": 4,
    "num_key_value_heads": 2})";
constexpr const char* kGpt2 = R"({"model_type": "gpt2", "vocab_size": 37, "n_positions": 8,
    "n_embd": 16, "n_layer": 1, "n_head": 4})";

Scenario WithMuon(Scenario scenario) {
  scenario.run.job.optimizer = OptimizerKind::kMuon;
  scenario.hyperparameters = {.learning_rate = {0.02}, .epsilon = 1e-3};
  return scenario;
}

Scenario OfConfig(const Scratch& scratch, const char* config) {
  Scenario scenario = WithMuon(Scenario(nullptr));
  scenario.run.job.load = ModelFile(scratch.Write("config.json", config));
  scenario.run.job.model = {.batch = 4, .sequence = 7};
  return scenario;
}

std::vector<std::string> TakenByMuon(const Scenario& scenario) {
  const StepGraph step = LoadJob(scenario.run.job).step;
  std::vector<std::string> names;
  for (const TensorId t : step.updated_whole) names.push_back(step.tensor(t).name);
  return names;
}

// How far a first step moves a matrix that stands alone, and has this gradient.
Array FallOfOneMatrix(const Array& gradient) {
  const int64_t rows = gradient.shape()[0], columns = gradient.shape()[1];
  const auto identity = [](int64_t size) {
    std::vector<double> all(size * size);
    for (int64_t i = 0; i < size; ++i) all[i * size + i] = 1;
    return Array::FromDoubles({size, size}, all, DType::kFloat32);
  };
  // The gradient of "w" is the input "y".
  const auto build = [&](GraphBuilder& b) {
    const Value x = MatMul(FloatInput(b, {rows, rows}), b.Parameter("w", {rows, columns}));
    const Value head = MatMul(x, b.Parameter("head", {columns, columns}, /*trainable=*/false));
    b.Output(SumOfAll(head * b.Input("y", DType::kFloat32, {rows, columns})));
  };
  Scenario scenario = WithMuon(Scenario(build, LossKind::kModel, {{"head", identity(columns)}}));
  scenario.hyperparameters.weight_decay = 0;
  scenario.data = {{"x", identity(rows)}, {"y", gradient}};
  return TrainAlone(scenario).Fall("w");
}

// A matrix with one entry at most in each row and column has those entries as its singular values.
TEST(Muon, MapsEachSingularValueByItsPolynomial) {
  const std::vector<double> values = {12, -4, 3};  // Their norm is 13.
  for (const auto& [rows, columns] : {std::pair<int64_t, int64_t>{3, 5}, {5, 3}, {3, 3}}) {
    std::vector<double> gradient(rows * columns), expected(rows * columns);
    for (int i = 0; i < 3; ++i) {
      const int64_t place = i * columns + (i + 1) % columns;
      double s = values[i] / 13;
      for (int turn = 0; turn < 5; ++turn)
        s = 3.4445 * s - 4.775 * std::pow(s, 3) + 2.0315 * std::pow(s, 5);
      gradient[place] = values[i];
      expected[place] = 0.02 * 0.2 * std::sqrt(std::max(rows, columns)) * s;
    }
    EXPECT_TRUE(ArraysNear(FallOfOneMatrix(Array::FromDoubles({rows, columns}, gradient)),
                           Array::FromDoubles({rows, columns}, expected), 1e-12));
  }
}

TEST(Muon, TakesTheHiddenMatricesAsTheyAreStored) {
  const Scratch scratch;
  EXPECT_THAT(TakenByMuon(OfConfig(scratch, kGpt2)),
              UnorderedElementsAre(
                  testing::EndsWith("attn.c_attn.weight"), testing::EndsWith("attn.c_proj.weight"),
                  testing::EndsWith("mlp.c_fc.weight"), testing::EndsWith("mlp.c_proj.weight")));
  const Scenario llama = OfConfig(scratch, kLlama);
  EXPECT_THAT(TakenByMuon(llama), testing::Each(testing::EndsWith("_proj.weight")));
  EXPECT_EQ(DescribeDelegation(LoadJob(llama.run.job).step, OptimizerKind::kMuon),
            "Of the parameters, muon updates 14, and adamw 7");

  Scenario mixed = WithMuon(Scenario([](GraphBuilder& b) {
    const Value table = b.Parameter("table that is also a layer", {4, 4});
    Value x = Gather(table, b.Input("ids", DType::kInt64, {2, 3}), 0);
    x = MatMul(x + b.Parameter("positions", {3, 4}), table);
    x = MatMul(x, Transpose(Slice(b.Parameter("packed", {8, 4}), 0, 4, 4), {1, 0}));
    x = MatMul(x, Reshape(b.Parameter("three dimensions", {4, 2, 2}), {4, 4}));
    b.Output(Dense(x, "head", 5) + Dense(x, "other head", 5));
  }));
  for (const DType precision : {DType::kFloat32, DType::kBFloat16}) {
    mixed.run.job.precision = precision;
    EXPECT_THAT(TakenByMuon(mixed), ElementsAre("packed"));
  }
}

TEST(Muon, OneTensorTravelsEachWayInTheRunsPrecision) {
  const FactoredType type = FactoredType::Of({DType::kFloat32, {6, 4}});
  const UpdateKind kind = MakeUpdateKind(type, DType::kBFloat16, {OptimizerKind::kMuon});
  EXPECT_EQ(kind.moments(), 1);
  for (const std::vector<TensorId>& travellers : {kind.gathered, kind.scattered}) {
    ASSERT_EQ(travellers.size(), 1) << ToString(kind);
    EXPECT_EQ(kind.types[travellers[0]], type.As(DType::kBFloat16));
  }
}

double ProductFlopsOfUpdate(const Program& program) {
  double flops = 0;
  for (const Step& step : program.segments[program.schedule.back().segment].steps) {
    const auto* kernel = std::get_if<KernelStep>(&step.action);
    const Work work = kernel != nullptr ? InfoOf(kernel->call->op).WorkOf(*kernel->call) : Work();
    if (work.products) flops += work.flops;
  }
  return flops;
}

TEST(Muon, RanksShareItsWorkUnderEveryGrid) {
  const Scratch scratch;
  for (const char* config : {kLlama, kGpt2}) {
    Scenario scenario = OfConfig(scratch, config);
    scenario.steps = 2;
    const Outcome alone = TrainAlone(scenario);
    const double all = ProductFlopsOfUpdate(alone.ranks[0].program);
    for (const char* strategy : {"data", "fsdp", "grid:tp=4", "grid:dp=2,tp=2",
                                 "grid:dp=2,tp=2,zero=1", "grid:dp=2,pp=2,zero=2"}) {
      SCOPED_TRACE(fmt::format("{}, {}", strategy, config));
      if (config == kGpt2 && std::string_view(strategy).find("pp") != std::string::npos) continue;
      scenario.run.planning.search.strategy = ParseStrategy(strategy);
      const Outcome outcome = TrainOn(scenario, 4);
      EXPECT_TRUE(Agree(outcome, alone, 1e-9));
      std::vector<double> flops;
      for (const Outcome::Rank& rank : outcome.ranks)
        flops.push_back(ProductFlopsOfUpdate(rank.program));
      EXPECT_EQ(std::reduce(flops.begin(), flops.end()), all);
      EXPECT_LT(std::ranges::max(flops), all / 3);
    }
  }
}

TEST(Muon, TakesTheExpertsButNotTheirRoutersOrBiases) {
  Scenario scenario = WithMuon(BiasedModel().ToTrain());
  for (const DType precision : {DType::kFloat32, DType::kBFloat16}) {
    scenario.run.job.precision = precision;
    const StepGraph step = LoadJob(scenario.run.job).step;
    std::vector<std::string> names;
    for (const TensorId t : step.graph.TensorsOfKind(TensorKind::kParameter)) {
      if (step.uses[t].has_gradient && step.UpdateOf(t).group.optimizer == OptimizerKind::kMuon)
        names.push_back(step.tensor(t).name);
    }
    EXPECT_THAT(names, ElementsAre("0.up", "0.down", "1.up", "1.down"));
  }
}

TEST(Muon, TreatsEachExpertsMatrixAsIfItStoodAlone) {
  // Some of so many experts get no token.
  Scenario scenario = BiasedModel{.layers = 1, .experts = 12}.ToTrain();
  const Outcome by_gradient = TrainAlone(scenario);
  scenario = WithMuon(scenario);
  scenario.hyperparameters.weight_decay = 0;
  const Outcome outcome = TrainAlone(scenario);
  EXPECT_EQ(outcome.step().routing.value().emptiest_expert, 0);
  for (const char* name : {"0.up", "0.down"}) {
    const Array gradients = by_gradient.Fall(name), falls = outcome.Fall(name);
    const Shape shape(falls.shape().end() - 2, falls.shape().end());
    for (int64_t first = 0; first < falls.size(); first += NumElements(shape)) {
      const auto matrix_of = [&](const Array& stack) {
        const std::span values = stack.values<double>().subspan(first, NumElements(shape));
        return Array::FromDoubles(shape, {values.begin(), values.end()});
      };
      EXPECT_TRUE(ArraysNear(matrix_of(falls), FallOfOneMatrix(matrix_of(gradients)), 1e-8))
          << name;
    }
  }
}

TEST(Muon, RanksShareOutTheExpertsUnderAnyPlan) {
  Scenario scenario = WithMuon(BiasedModel{.experts = 8}.ToTrain());
  scenario.steps = 2;
  const Outcome alone = TrainAlone(scenario);
  for (int seed = 0; seed < 12; ++seed) {
    const int ranks = 2 + seed % 9;
    scenario.run.planning.search = RandomSearchOptions(ranks, seed);
    scenario.run.planning.cluster = seed % 2 == 0 ? "cpu" : "h100";
    EXPECT_TRUE(Agree(TrainOn(scenario, ranks), alone, 1e-8)) << "seed " << seed;
  }
  for (const char* strategy : {"data", "fsdp", "grid:tp=4", "grid:dp=2,tp=2,zero=1"}) {
    SCOPED_TRACE(strategy);
    scenario.run.planning = {.search = {.strategy = ParseStrategy(strategy)}};
    const Outcome outcome = TrainOn(scenario, 4);
    EXPECT_TRUE(Agree(outcome, alone, 1e-8));
    for (const Outcome::Rank& rank : outcome.ranks)
      EXPECT_EQ(4 * ProductFlopsOfUpdate(rank.program),
                ProductFlopsOfUpdate(alone.ranks[0].program));
  }
}

TEST(Muon, NoRankGathersAllExperts) {
  Scenario scenario = WithMuon(BiasedModel{.experts = 32}.ToTrain());
  scenario.run.planning.search.strategy = ParseStrategy("fsdp");
  const Outcome outcome = TrainOn(scenario, 4);
  const Program& program = outcome.ranks[0].program;
  for (const Step& step : program.segments[program.schedule.back().segment].steps) {
    if (!std::holds_alternative<KernelStep>(step.action)) continue;
    for (const BufferId b : step.writes)
      EXPECT_LE(program.buffers[b].bytes, outcome.weights.at("0.up").bytes() / 4);
  }
}

}  // namespace
}  // namespace partita
