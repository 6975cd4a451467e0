#include "api/evaluate.h"

#include "api/train.h"
#include "io/safetensors.h"
#include "runtime/comm/local_world.h"
#include "tests/io/scratch.h"
#include "tests/support/arrays.h"
#include "tests/training/scenario.h"

namespace partita {
namespace {

using testing::HasSubstr;

TEST(Evaluation, CountsTheRowsThatTrainingLeavesOut) {
  const Scratch scratch;
  const DataFiles data{{scratch.Path("data")}};
  WriteSafetensors(data.paths[0], {{"x", RandomArray({DType::kFloat32, {17, 5}}, 1)},
                                   {"labels", RandomArray({DType::kInt64, {17}}, 2, 0, 2)}});
  std::vector<Evaluation> results;
  for (const auto& [size, strategy] :
       {std::pair{1, "data"}, {4, "data"}, {4, "fsdp"}, {4, "auto"}, {4, "random:3"}}) {
    std::string log;
    RunLocalWorld(size, [&](World& world) {
      const Ranks ranks(world, [&](const std::string& line) { log += line; });
      RunOptions run =
          Scenario([](GraphBuilder& b) {
            b.Output(Dense(Unary("Tanh", Dense(FloatInput(b, {8, 5}), "a", 6)), "b", 3));
          }).run;
      run.planning.search.strategy = ParseStrategy(strategy);
      const std::string saved = scratch.Path("weights.safetensors");
      const TrainOptions options{
          .data = data, .epochs = 2, .hyperparameters = {{0.5}}, .save_file = saved};
      EXPECT_EQ(Train(ranks, run, options).steps, 4);
      run.weights = saved;
      const Evaluation result = Evaluate(ranks, run, data);
      if (ranks.is_first()) results.push_back(result);
    });
    EXPECT_THAT(log, HasSubstr("leaves out 1 row,"));
    EXPECT_EQ(results.back().count, 17);
    EXPECT_NEAR(results.back().loss, results[0].loss, 1e-6) << strategy;
    EXPECT_EQ(results.back().accuracy, results[0].accuracy) << strategy;
  }
}

// Ten rows, and a model that ties them together: its loss is the mean of the squares of `doubled`.
class CoupledRows : public testing::Test {
 protected:
  CoupledRows() {
    WriteSafetensors(data_.paths[0], {{"x", Counting({10, 1})}});
    run_.job.load = [](const ModelOptions& options) {
      const auto build = [&](GraphBuilder& b) {
        const Value x = FloatInput(b, {*options.batch, 1});
        const Value doubled = x * b.Parameter("w", {1});
        b.Output(ReduceMean(doubled * doubled, {0, 1}));
        b.Output(doubled);
      };
      Model model =
          Scenario(build, LossKind::kModel, {{"w", Filled({1}, 2)}}).run.job.load(options);
      model.output_names = {"loss", "doubled"};
      return model;
    };
  }

  Evaluation EvaluateOn(int size, const std::string& outputs) const {
    Evaluation result;
    RunLocalWorld(size, [&](World& world) {
      const Evaluation own = Evaluate(Ranks(world), run_, data_, outputs);
      if (world.rank() == 0) result = own;
    });
    return result;
  }

  const Scratch scratch_;
  const DataFiles data_{{scratch_.Path("data")}};
  const std::string outputs_ = scratch_.Path("outputs");
  RunOptions run_ = Scenario(nullptr, LossKind::kModel).run;
};

TEST_F(CoupledRows, AShortLastBatchIsNotPadded) {
  for (const int64_t batch : {3, 4, 10, 16}) {
    run_.job.model.batch = batch;
    EXPECT_NEAR(EvaluateOn(3, outputs_).loss, 114, 1e-5) << batch;
    const Dataset saved({outputs_}, {{"doubled", DType::kFloat64, {1}}});
    EXPECT_THAT(saved.Read("doubled", Counting({10}).ToInts()).ToDoubles(),
                testing::ElementsAre(0, 2, 4, 6, 8, 10, 12, 14, 16, 18));
  }
}

TEST_F(CoupledRows, MicrobatchesWeighAlikeButGiveNoOutputs) {
  run_.job.model.batch = 4;
  run_.planning.search.microbatches = 2;
  EXPECT_NEAR(EvaluateOn(2, "").loss, 114, 1e-5);
  EXPECT_THAT([&] { EvaluateOn(2, outputs_); },
              testing::ThrowsMessage<SharedError>(HasSubstr("`outputs` needs one micro-batch")));
}

TEST_F(CoupledRows, MicrobatchesOfAMeanTrainAsOneBatch) {
  Scenario scenario(nullptr);
  scenario.run = run_;
  scenario.run.job.model.batch = 10;
  scenario.run.planning.search = {.stages = 2, .microbatches = 5};
  scenario.data = {{"x", Counting({10, 1})}};
  const Outcome outcome = TrainOn(scenario, 2);
  EXPECT_THAT(outcome.job.warnings, testing::IsEmpty());
  EXPECT_NEAR(outcome.step().loss, 114, 1e-5);
  EXPECT_TRUE(AllNear(outcome.Fall("w"), 114, 1e-6));
}

}  // namespace
}  // namespace partita
