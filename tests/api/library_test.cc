// The library as a program that embeds it uses it.

#include <mpi.h>

#include <cmath>

#include "api/partita.h"
#include "io/safetensors.h"
#include "tests/io/scratch.h"
#include "tests/runtime/comm/launch.h"
#include "tests/support/arrays.h"

namespace partita {
namespace {

using testing::HasSubstr;

auto Refused(const char* reason) { return testing::ThrowsMessage<SharedError>(HasSubstr(reason)); }

// With dropout and running statistics, so that evaluation has another graph than training.
void BuildClassifier(ModelBuilder& model) {
  const Value x = model.Input("x", DType::kFloat32, {model.batch(), 6});
  const Value hidden = MatMul(x, model.Parameter("w1", {6, 8}, {.deviation = 0.5}));
  const Value mean = model.Parameter("mean", {8}, {}, /*trainable=*/false);
  const Value variance = model.Parameter("variance", {8}, {.mean = 1}, /*trainable=*/false);
  const bool training = model.options().training;
  const BatchStatistics statistics =
      training ? StatisticsOfBatch(hidden) : BatchStatistics{mean, variance};
  if (training) {
    model.Update(mean, mean * 0.5 + statistics.mean * 0.5);
    model.Update(variance, variance * 0.5 + statistics.variance * 0.5);
  }
  const Value normal = BatchNorm(hidden, model.Parameter("scale", {8}, {.mean = 1}),
                                 model.Parameter("shift", {8}, {}), statistics, 1e-5, training);
  const GraphBuilder::Scope scope(model, "head");
  model.Output(MatMul(model.Dropout(Unary("Tanh", normal), 0.25),
                      model.Parameter("w2", {8, 3}, {.deviation = 0.5})));
}

Arrays Rows(int64_t count, uint64_t seed) {
  return {
      {"x", RandomArray({DType::kFloat32, {count, 6}}, seed)},
      {"labels", RandomArray({DType::kInt64, {count}}, seed + 100, 0, 2).CastTo(DType::kInt32)}};
}

RunOptions Classifier() {
  return {.job = {.load = ModelBuiltBy("classifier", BuildClassifier), .model = {.batch = 8}},
          .device = {.kind = DeviceOptions::Kind::kCpu, .threads = 1}};
}

struct History {
  std::vector<double> losses;
  std::vector<Evaluation> evaluations;
};

History TrainAndValidate(World& world, const RunOptions& run, bool validates,
                         const std::string& save = "") {
  const Ranks ranks(world);
  Session session(ranks, run);
  Trainer trainer(session, {.learning_rate = {0.05}}, 4);
  std::optional<Evaluator> evaluator;
  if (validates) evaluator.emplace(session);
  History history;
  for (int step = 0; step < 4; ++step) {
    history.losses.push_back(trainer.Step(Rows(8, step)).loss);
    if (validates) history.evaluations.push_back(evaluator->Run(Rows(19, 50)));
  }
  if (!save.empty()) SaveWeights(session, save);
  return history;
}

TEST(Library, ValidationGivesEvalsLossAndChangesNoBitOfTraining) {
  const Scratch scratch;
  const DataFiles held_out{{scratch.Path("held_out")}};
  WriteSafetensors(held_out.paths[0], Rows(19, 50));
  RunOptions run = Classifier();
  const auto solo = MakeSoloWorld();
  const History alone = TrainAndValidate(*solo, run, true, scratch.Path("weights"));
  RunOptions saved = run;
  saved.weights = scratch.Path("weights");
  EXPECT_EQ(alone.evaluations.back().loss, Evaluate(Ranks(*solo), saved, held_out).loss);
  EXPECT_NE(alone.evaluations.back().loss, alone.evaluations.front().loss);

  for (const char* strategy :
       {"auto", "data", "fsdp", "random:1", "random:2", "random:3", "random:4"}) {
    for (const int stages : {1, 2, 4}) {
      if (stages > 1 && !std::string_view(strategy).starts_with("random")) continue;
      SCOPED_TRACE(fmt::format("{} on {} stages", strategy, stages));
      run.planning.search = {.strategy = ParseStrategy(strategy), .stages = stages};
      RunLocalWorld(4, [&](World& world) {
        const History history = TrainAndValidate(world, run, true);
        EXPECT_EQ(history.losses, TrainAndValidate(world, run, false).losses);
        for (size_t step = 0; step < history.losses.size(); ++step) {
          EXPECT_EQ(history.evaluations[step].rows, 19);
          EXPECT_NEAR(history.evaluations[step].loss, alone.evaluations[step].loss, 1e-4)
              << strategy;
        }
      });
    }
  }
}

TEST(Library, AnEvaluatorTakesNoMemoryForWeightsOrActivations) {
  RunOptions run = Classifier();
  run.job.load = ModelBuiltBy("wide", [](ModelBuilder& model) {
    const Value x = model.Input("x", DType::kFloat32, {model.batch(), 256});
    model.Output(MatMul(Unary("Tanh", MatMul(x, model.Parameter("a", {256, 256}, {}))),
                        model.Parameter("b", {256, 256}, {})));
  });
  run.planning.search.strategy = ParseStrategy("fsdp");
  RunLocalWorld(2, [&](World& world) {
    const Ranks ranks(world);
    Session session(ranks, run);
    const Session evaluator = Session::EvaluatorOf(session);
    EXPECT_GT(evaluator.executor().program().arena_bytes, 400'000);
    EXPECT_LT(evaluator.executor().arena_bytes(), 4096);
  });
}

TEST(Library, AnEvaluatorCopiesWeightsThatItCannotShare) {
  // In 16 bits a weight is stored as its operators read it, and only evaluation normalises this
  // one.
  RunOptions run = Classifier();
  run.job.precision = DType::kBFloat16;
  run.job.load = ModelBuiltBy("two ways", [](ModelBuilder& model) {
    const Value x = model.Input("x", DType::kFloat32, {model.batch(), 6});
    const Value w = model.Parameter("w", {6, 3}, {.deviation = 0.5});
    const Value extra = model.Parameter("extra", {3}, {.deviation = 2}, /*trainable=*/false);
    model.Output(model.options().training ? MatMul(x, w) : MatMul(x, Softmax(w, 0)) + extra);
  });
  run.planning.search.strategy = ParseStrategy("fsdp");
  const Scratch scratch;
  WriteSafetensors(scratch.Path("held_out"), Rows(19, 50));
  RunLocalWorld(2, [&](World& world) {
    const History history = TrainAndValidate(world, run, true, scratch.Path("weights"));
    RunOptions saved = run;
    saved.weights = scratch.Path("weights");
    EXPECT_EQ(history.evaluations.back().loss,
              Evaluate(Ranks(world), saved, {{scratch.Path("held_out")}}).loss);
  });
}

TEST(Library, WeightsThatAreSetAreReadBackAndTrainedFrom) {
  const Array w1 = RandomArray({DType::kFloat32, {6, 8}}, 7),
              w2 = RandomArray({DType::kFloat32, {8, 3}}, 8);
  RunOptions run = Classifier();
  run.job.precision = DType::kBFloat16;
  run.job.model.freeze = {"w1"};
  run.planning.search.strategy = ParseStrategy("fsdp");
  RunLocalWorld(3, [&](World& world) {
    const Ranks ranks(world);
    Session session(ranks, run);
    EXPECT_THAT(session.ParameterNames(),
                testing::ElementsAre("mean", "scale", "shift", "variance", "w1", "w2"));
    for (const auto& [name, values] : Arrays{{"w1", w1}, {"w2", w2}}) {
      session.SetParameter(name, values);
      const std::optional<Array> read = session.Parameter(name);
      ASSERT_EQ(read.has_value(), ranks.is_first());
      EXPECT_TRUE(!read || ArraysNear(*read, values, 0));
    }
    session.SetParameter("w2", Array(DType::kFloat64, {8, 3}));
    EXPECT_NEAR(Trainer(session, {}, 1).Step(Rows(8, 1)).loss, std::log(3), 1e-6);
  });
}

TEST(Library, BadBatchesAndNamesAreRefusedOnEveryRankAndLoseNothing) {
  RunLocalWorld(2, [&](World& world) {
    const Ranks ranks(world);
    Session session(ranks, Classifier());
    Trainer trainer(session, {}, 1);
    Arrays bad = Rows(8, 1);
    bad["labels"].values<int32_t>()[7] = 3;
    EXPECT_THAT([&] { trainer.Step(bad); }, Refused("row 7 of 'labels' holds 3"));
    bad.erase("labels");
    EXPECT_THAT([&] { trainer.Step(bad); }, Refused("has no array 'labels'"));
    EXPECT_THAT([&] { trainer.Step(Rows(7, 1)); },
                Refused("has 7 rows, but the job was planned for 8"));
    EXPECT_THAT([&] { session.Parameter("w3"); }, Refused("no parameter 'w3'"));
    EXPECT_THAT([&] { session.SetParameter("w2", Array(DType::kFloat32, {3, 8})); },
                Refused("takes floats of shape [8,3]"));
    EXPECT_EQ(trainer.Step(Rows(8, 1)).step, 1);
  });
}

TEST(Library, WhatIsNoWholeStepLeavesNoTraceInTheStatistics) {
  RunOptions run = Classifier();
  run.job.precision = DType::kFloat16;
  run.planning.search.strategy = ParseStrategy("data");
  RunLocalWorld(2, [&](World& world) {
    const Ranks ranks(world);
    Session disturbed(ranks, run), plain(ranks, run);
    Trainer trainer(disturbed, {}, 1);
    trainer.set_state({.loss_scale = {0x1p24}});
    Arrays bad = Rows(8, 2);
    bad["x"].values<float>()[6] = INFINITY;
    EXPECT_THAT([&] { trainer.Step(bad); }, Refused("the loss is not finite. Row 1 "));
    const double loss = trainer.Rehearse(OpenData(Rows(8, 1), disturbed),
                                         std::vector<int64_t>{0, 1, 2, 3, 4, 5, 6, 7});
    const StepReport report = trainer.Step(Rows(8, 1));
    EXPECT_EQ(report.loss, loss);
    EXPECT_GT(report.retries, 0);

    Trainer at_once(plain, {}, 1);
    at_once.set_state({.loss_scale = {trainer.state().loss_scale.value}});
    EXPECT_EQ(at_once.Step(Rows(8, 1)).retries, 0);
    for (const std::string& name : plain.ParameterNames()) {
      const std::optional<Array> expected = plain.Parameter(name);
      const std::optional<Array> actual = disturbed.Parameter(name);
      EXPECT_TRUE(!expected || ArraysNear(*actual, *expected, 0)) << name;
    }
  });
}

TEST(Library, AGradientThatOverflowsAtEveryScaleEndsTheStep) {
  RunOptions run = Classifier();
  run.job.precision = DType::kFloat16;
  run.job.load = ModelBuiltBy("root of zero", [](ModelBuilder& model) {
    const Value x = model.Input("x", DType::kFloat32, {model.batch(), 6});
    model.Output(MatMul(x, Unary("Sqrt", model.Parameter("w", {6, 3}, {}))));
  });
  const auto solo = MakeSoloWorld();
  const Ranks ranks(*solo);
  Session session(ranks, run);
  Trainer trainer(session, {}, 1);
  EXPECT_THAT([&] { trainer.Step(Rows(8, 1)); }, Refused("step 1: the gradient is not finite"));
  EXPECT_EQ(trainer.state().loss_scale.value, LossScale().value);
}

TEST(Library, ABatchThatWasReadAheadYieldsToTheOneThatIsGiven) {
  const auto solo = MakeSoloWorld();
  const Ranks ranks(*solo);
  const auto second_loss = [&](std::vector<int64_t> ahead) {
    Session session(ranks, Classifier());
    Trainer trainer(session, {}, 2);
    const Dataset data = OpenData(Rows(16, 1), session);
    trainer.Step(data, std::vector<int64_t>{0, 1, 2, 3, 4, 5, 6, 7}, ahead);
    return trainer.Step(Rows(8, 2)).loss;
  };
  EXPECT_EQ(second_loss({8, 9, 10, 11, 12, 13, 14, 15}), second_loss({}));
}

TEST(Library, FrozenWeightsSurviveSavesOverTheirSource) {
  const Scratch scratch;
  const auto solo = MakeSoloWorld();
  const Ranks ranks(*solo);
  RunOptions run = Classifier();
  run.job.precision = DType::kBFloat16;
  run.job.model.freeze = {"w2"};
  Session first(ranks, run);
  SaveWeights(first, run.weights = scratch.Path("weights"), DType::kBFloat16);
  Session session(ranks, run);
  const Array before = *session.Parameter("w2");
  for (int i = 0; i < 2; ++i) SaveWeights(session, run.weights);
  EXPECT_TRUE(ArraysNear(ReadArray(ReadSafetensors(run.weights).at("w2")), before, 0));
}

TEST(Library, CheckpointsRefuseWhatWouldLoseOrMixThem) {
  const Scratch scratch;
  const auto solo = MakeSoloWorld();
  const Ranks ranks(*solo);
  const auto linear = [](const char* activation) {
    RunOptions run = Classifier();
    run.job.load = ModelBuiltBy("linear", [=](ModelBuilder& model) {
      const Value x = model.Input("x", DType::kFloat32, {model.batch(), 6});
      model.Output(
          Unary(activation, MatMul(model.Dropout(x, 0.5), model.Parameter("w", {6, 3}, {}))));
    });
    return run;
  };
  const CheckpointOptions options{.folder = scratch.Path("saved"), .resume = true};
  Session session(ranks, linear("Tanh"));
  EXPECT_THAT([&] { Checkpoints(session, {.folder = options.folder, .keep = 0}, {}); },
              Refused("keep is 0"));
  Checkpoints(session, options, {}).Save({.steps = 5});
  EXPECT_THAT([&] { Checkpoints(session, options, {}).Save({.steps = 1}); },
              Refused("holds step 5"));

  Session other(ranks, linear("Relu"));
  EXPECT_THAT([&] { Checkpoints(other, options, {}).Restore(); }, Refused("another model"));
  RunOptions without_dropout = linear("Tanh");
  without_dropout.job.model.dropout = 0;
  Session same(ranks, without_dropout);
  EXPECT_EQ(Checkpoints(same, options, {}).Restore()->steps, 5);
}

TEST(Library, BadOptionsAndModelsAreRefusedByName) {
  const auto solo = MakeSoloWorld();
  const Ranks ranks(*solo);
  RunOptions run = Classifier();
  EXPECT_THAT([&] { Train(ranks, run, {.eval_every = 0}); }, Refused("eval_every is 0"));
  EXPECT_THAT([&] { ChooseCluster({.devices = 0}); }, IsRefusedWith("devices is 0"));
  run.job.load = ModelBuiltBy("uneven", [](ModelBuilder& model) {
    const Value x = model.Input("x", DType::kFloat32, {model.batch(), 6});
    model.Output(MatMul(x, model.Parameter(model.options().training ? "a" : "b", {6, 3}, {})));
  });
  Session session(ranks, run);
  EXPECT_THAT([&] { const Evaluator evaluator(session); }, Refused("'b' that training lacks"));
  EXPECT_THAT([&] { session.Parameter("a", Span{6, 2, 5}); }, Refused("no 5 rows from row 2"));
  run.planning.search.microbatches = 0;
  EXPECT_THAT([&] { Session(ranks, run); }, Refused("microbatches is 0"));
}

TEST(Library, ListsAnOperatorsStrategiesWithTheCheapestFirst) {
  const Job job = LoadJob(Classifier().job);
  const Cluster cluster = ChooseCluster({.devices = 2});
  std::vector<std::string> cuts;
  double last = 0;
  for (const StrategyCost& cost : StrategiesOf(job, "head/MatMul", cluster)) {
    cuts.push_back(ToString(cost.cuts));
    EXPECT_GE(cost.compute_seconds + cost.traffic_seconds, last);
    last = cost.compute_seconds + cost.traffic_seconds;
    EXPECT_EQ(cost.traffic_bytes == 0, cuts.back() == "(1,1),(1,1)");
  }
  EXPECT_THAT(cuts, testing::UnorderedElementsAre("(1,1),(1,1)", "(2,1),(1,1)", "(1,2),(2,1)",
                                                  "(1,1),(1,2)"));
  EXPECT_THAT([&] { StrategiesOf(job, "tail", cluster); }, IsRefusedWith("no operator 'tail'"));
}

TEST(Library, ABuiltModelPassesTheCheck) {
  RunLocalWorld(2, [](World& world) { EXPECT_TRUE(Check(Ranks(world), Classifier()).passed); });
}

TEST(Library, SuggestsTheNearestWord) {
  const std::vector<std::string> known = {"--batch",       "--betas",   "--lr",
                                          "--lr-schedule", "a100-40gb", "h100"};
  for (const auto& [typed, meant] :
       std::map<std::string, std::string>{{"--bacth", "--batch"},
                                          {"--batch-size", "--batch"},
                                          {"--LR_schedule", "--lr-schedule"},
                                          {"-lr", "--lr"},
                                          {"h200", "h100"},
                                          {"a100-40", "a100-40gb"}}) {
    EXPECT_EQ(Suggestion(typed, known), "; did you mean " + meant + "?");
  }
  EXPECT_EQ(Suggestion("--zebra", known), "");
}

// The even ranks and the odd ones train two jobs, while a message of the caller's is under way.
TEST(MpiRank, Halves) {
  int threading = 0, rank = 0, message = 0;
  EXPECT_THAT([] { WorldOf(MPI_COMM_WORLD); }, IsRefusedWith("MPI_Init_thread first"));
  MPI_Init_thread(nullptr, nullptr, MPI_THREAD_SERIALIZED, &threading);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm half = MPI_COMM_NULL;
  MPI_Comm_split(MPI_COMM_WORLD, rank % 2, rank, &half);
  MPI_Request own = MPI_REQUEST_NULL;
  MPI_Irecv(&message, 1, MPI_INT, MPI_ANY_SOURCE, MPI_ANY_TAG, half, &own);

  RunOptions run = Classifier();
  run.seed = rank % 2;
  run.planning.search.strategy = ParseStrategy("fsdp");
  const History shared = TrainAndValidate(*WorldOf(half), run, false);
  const History alone = TrainAndValidate(*MakeSoloWorld(), run, false);
  EXPECT_THAT(shared.losses, testing::Pointwise(testing::DoubleNear(1e-5), alone.losses));

  MPI_Send(&rank, 1, MPI_INT, 1 - rank / 2, 0, half);
  MPI_Wait(&own, MPI_STATUS_IGNORE);
  EXPECT_EQ(message, rank ^ 2);
  MPI_Comm_free(&half);
  MPI_Finalize();
}

TEST(Library, TrainsOnTheCallersCommunicator) { EXPECT_EQ(LaunchMpiRanks(4, "Halves"), 0); }

}  // namespace
}  // namespace partita
