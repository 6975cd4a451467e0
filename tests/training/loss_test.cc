#include <cmath>

#include "api/evaluate.h"
#include "io/safetensors.h"
#include "runtime/comm/local_world.h"
#include "tests/io/scratch.h"
#include "tests/support/arrays.h"
#include "tests/training/scenario.h"

namespace partita {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;
using Ending = std::function<Value(Value)>;

// Four classes on axis 1 of images that are 4 x 4, so no shape tells where they are.
Scenario Segmenting(const Ending& ending, int64_t classes = 4) {
  return Scenario([=](GraphBuilder& b) {
    const Value weight = b.Parameter("w", {classes, 2, 1, 1});
    b.Output(ending(Conv(FloatInput(b, {3, 2, 4, 4}), weight, {{1, 1}, {1, 1}, {0, 0}, {0, 0}})));
  });
}

Value ChannelsToEnd(Value x) { return Transpose(x, {0, 2, 3, 1}); }
Value Sigmoid(Value x) { return Unary("Sigmoid", x); }

TEST(CrossEntropy, TakesClassesAndLogitsFromTheGraph) {
  const Outcome expected = TrainAlone(Segmenting(ChannelsToEnd));
  const std::vector<Ending> endings = {
      [](Value x) { return x; },
      [](Value x) { return Concat(Split(x, 1, {1, 3}), 1); },
      [](Value x) { return Transpose(x, {0, 2, 1, 3}); },
      [](Value x) { return Softmax(x, 1); },
      [](Value x) { return ChannelsToEnd(Softmax(x, 1)); },
      [](Value x) { return LogSoftmax(x, 1); },
      [](Value x) { return Unary("Exp", LogSoftmax(x, 1)); },
      [](Value x) { return Unary("Log", Softmax(x, 1)); },
      [](Value x) { return (Softmax(x, 1) + Softmax(x + 1, 1)) * 0.5; },
      [](Value x) {
        const Value exp = Unary("Exp", x);
        return exp / ReduceSum(exp, {1}, true);
      }};
  for (size_t i = 0; i < endings.size(); ++i)
    EXPECT_TRUE(Agree(TrainOn(Segmenting(endings[i]), 2), expected)) << i;
}

TEST(CrossEntropy, ASaturatedSoftmaxKeepsItsGradientAndItsOutput) {
  Scenario scenario(
      [](GraphBuilder& b) { b.Output(Softmax(FloatInput(b, {1, 2}) + b.Parameter("w", {2}), 1)); },
      LossKind::kCrossEntropy, {{"w", Filled({2}, 0)}});
  scenario.data = {{"x", Array::FromDoubles({1, 2}, {0, 900})},
                   {"labels", Array::FromInts({1}, {0})}};
  scenario.keep_outputs = true;
  const Outcome outcome = TrainAlone(scenario);
  EXPECT_EQ(outcome.step().loss, 900);
  EXPECT_THAT(outcome.Fall("w").ToDoubles(), ElementsAre(-1, 1));
  ASSERT_EQ(outcome.outputs[0].size(), 1);
  EXPECT_THAT(outcome.outputs[0][0].ToDoubles(), ElementsAre(0, 1));
}

TEST(CrossEntropy, OfOneScoreIsBinary) {
  for (const Ending& ending : std::vector<Ending>{
           [](Value x) { return x; }, Sigmoid, [](Value x) { return Reshape(Sigmoid(x), {2}); }}) {
    Scenario scenario(
        [&](GraphBuilder& b) { b.Output(ending(FloatInput(b, {2, 1}) * b.Parameter("w", {1}))); },
        LossKind::kCrossEntropy, {{"w", Filled({1}, 1)}});
    scenario.data = {{"x", Array::FromDoubles({2, 1}, {2, 3})},
                     {"labels", Array::FromInts({2}, {0, 1})}};
    EXPECT_NEAR(TrainOn(scenario, 2).step().loss,
                (std::log1p(std::exp(2)) + std::log1p(std::exp(-3))) / 2, 1e-12);
  }
  EXPECT_TRUE(Agree(TrainAlone(Segmenting(Sigmoid, 1)), TrainAlone(Segmenting(ChannelsToEnd, 1))));
  EXPECT_THAT([] { LoadJob(Segmenting(Sigmoid).run.job); },
              IsRefusedWith("ends in Sigmoid", "`loss=model`"));
}

TEST(CrossEntropy, AsksForTheAxisWhereNeitherGraphNorLabelsTell) {
  const auto job_of = [](const Shape& shape) {
    return Scenario([=](GraphBuilder& b) {
             b.Output(Reshape(Dense(FloatInput(b, {2, 3}), "a", shape[1] * shape[2]), shape));
           })
        .run.job;
  };
  JobOptions job = job_of({2, 3, 5});
  EXPECT_EQ(LoadJob(job).classes, 5);
  job.model.data_shapes["labels"] = {99, 5};
  EXPECT_EQ(LoadJob(job).classes, 3);
  job = job_of({2, 4, 4});
  EXPECT_THAT([&] { LoadJob(job); }, IsRefusedWith("axis 1 or 2", "`class-axis`"));
  job.class_axis = -2;
  EXPECT_EQ(LoadJob(job).classes, 4);
  job.class_axis = 3;
  EXPECT_THAT([&] { LoadJob(job); }, IsRefusedWith("from 1 to 2"));
}

// A loss from each label's loss, whether that label counts, and the logits.
using OwnLoss = std::function<Value(Value losses, Value counts, Value logits)>;

Value Mean(Value losses, Value counts, Value) { return SumOfAll(losses) / SumOfAll(counts); }

// Its six rows have 0, 0, 1, 3, 2 and 3 labels that are not 255.
Scenario WithOwnLoss(const OwnLoss& loss) {
  Scenario scenario(nullptr, LossKind::kModel);
  scenario.run.job.load = [loss](const ModelOptions& options) {
    const auto build = [&](GraphBuilder& b) {
      const int64_t rows = options.batch.value_or(6);
      const Value logits = Dense(Unary("Tanh", Dense(FloatInput(b, {rows, 3, 2}), "a", 5)), "b", 4);
      const Value y = b.Input("y", DType::kInt64, {rows, 3});
      const Value counts = Unary("Not", Binary("Equal", y, ScalarLike(y, 255)));
      b.Output(loss(CrossEntropy(logits, y, 0, 255), Cast(counts, DType::kFloat32), logits));
    };
    return Scenario(build).run.job.load(options);
  };
  scenario.data = {{"x", RandomArray({DType::kFloat32, {6, 3, 2}}, 1)},
                   {"y", Array::FromInts({6, 3}, {255, 255, 255, 255, 255, 255, 255, 2, 255, 0, 1,
                                                  3, 255, 1, 1, 2, 3, 0})}};
  return scenario;
}

TEST(OwnLoss, IsThatOfTheWholeBatchInAnyMicrobatches) {
  const std::vector<OwnLoss> losses = {
      Mean, [](Value losses, Value, Value) { return SumOfAll(losses); },
      [](Value losses, Value counts, Value) {
        return SumOfAll(losses * (counts / (SumOfAll(counts) + 0.5)));
      },
      [](Value losses, Value counts, Value logits) {
        const Value extra = logits.builder().Parameter("extra", {2});
        const Value by_position = ReduceSum(losses, {0}) / ReduceSum(counts, {0});
        return SumOfAll(by_position) * SumOfAll(extra) - ReduceMean(logits * logits, {0, 1, 2}) +
               SumOfAll(extra * extra);
      }};
  for (size_t i = 0; i < losses.size(); ++i) {
    Scenario scenario = WithOwnLoss(losses[i]);
    scenario.steps = 2;
    scenario.reads_ahead = true;
    const Outcome alone = TrainAlone(scenario);
    for (const int parts : {2, 3, 4}) {
      scenario.run.planning.search = {
          .strategy = ParseStrategy(fmt::format("random:{}", parts + 3 * i)),
          .stages = 1 + parts % 2,
          .microbatches = parts};
      const Outcome outcome = TrainOn(scenario, 4);
      EXPECT_TRUE(Agree(outcome, alone)) << i << " in " << parts;
      EXPECT_THAT(outcome.job.warnings, IsEmpty());
    }
  }
}

TEST(OwnLoss, ThatIsNotLinearInItsSumsIsNotSplit) {
  const JobOptions counted = WithOwnLoss([](Value losses, Value counts, Value logits) {
                               return Unary("Sqrt", Mean(losses, counts, logits));
                             }).run.job;
  EXPECT_THAT([&] { LoadJob(counted, {}, 2); }, IsRefusedWith("would weigh the labels wrongly"));
  const JobOptions ratio = WithOwnLoss([](Value losses, Value, Value logits) {
                             return SumOfAll(losses) / SumOfAll(logits);
                           }).run.job;
  EXPECT_THAT([&] { LoadJob(ratio, {}, 2); }, IsRefusedWith("would weigh the labels wrongly"));
  const JobOptions root = WithOwnLoss([](Value losses, Value, Value) {
                            return Unary("Sqrt", SumOfAll(losses));
                          }).run.job;
  EXPECT_THAT(LoadJob(root, {}, 2).warnings, ElementsAre(HasSubstr("it sees 3 rows at a time")));
  EXPECT_THAT([&] { LoadJob(root, {}, 4); }, IsRefusedWith("must divide the batch"));
}

TEST(OwnLoss, IsEvaluatedOverAllLabelsAtAnyBatch) {
  Scenario scenario = WithOwnLoss(Mean);
  const double expected = TrainAlone(scenario).step().loss;
  const Scratch scratch;
  const DataFiles data{{scratch.Path("data")}};
  WriteSafetensors(data.paths[0], scenario.data);
  for (const int batch : {2, 4}) {
    scenario.run.job.model.batch = batch;
    scenario.run.planning.search.microbatches = batch / 2;
    RunLocalWorld(2, [&](World& world) {
      const Evaluation result = Evaluate(Ranks(world), scenario.run, data);
      EXPECT_NEAR(result.loss, expected, 1e-12);
      EXPECT_EQ(result.count, 9);
    });
  }
}

TEST(OwnLoss, DecidesWhichLabelIsIgnored) {
  const std::vector<DataField> fields = DataFieldsOf(LoadJob(WithOwnLoss(Mean).run.job));
  EXPECT_TRUE(fields[1].is_labels);
  EXPECT_EQ(fields[1].limit, 4);
  EXPECT_THAT(fields[1].IgnoredValues(), ElementsAre(255));
}

}  // namespace
}  // namespace partita
