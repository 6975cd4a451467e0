#include <sys/resource.h>

#include <cmath>
#include <csignal>
#include <filesystem>
#include <fstream>
#include <set>

#include "api/save.h"
#include "api/train.h"
#include "io/safetensors.h"
#include "runtime/comm/local_world.h"
#include "tests/io/scratch.h"
#include "tests/support/arrays.h"
#include "tests/training/scenario.h"

namespace partita {
namespace {

namespace fs = std::filesystem;
using testing::HasSubstr;
using testing::ThrowsMessage;
using testing::UnorderedElementsAre;

// It has parameters of 6, 1 and no dimensions, a frozen one, and one that nothing reads.
void Build(GraphBuilder& b, int64_t width) {
  const Value mixing = Reshape(b.Parameter("six", {1, 5, 1, 2, 2, 2}), {5, 8});
  const Value x = MatMul(FloatInput(b, {4, 5}), mixing) * b.Parameter("scalar", {});
  b.Parameter("unread", {3}, /*trainable=*/false);
  const Value hidden = Dropout(Unary("Tanh", Dense(x, "a", width)), 0.25, 0);
  b.Output(MatMul(hidden, b.Parameter("frozen", {width, 3}, /*trainable=*/false)));
}

class Checkpointing : public testing::Test {
 protected:
  Checkpointing() {
    run_.job.precision = DType::kFloat32;
    run_.job.optimizer = JobOptions::Optimizer::kAdamW;
    run_.seed = 7;
    WriteSafetensors(scratch_.Path("data"), Rows());
    options_ = {.data = {{scratch_.Path("data")}},
                .hyperparameters = {{.peak = 0.05, .warmup_steps = 7}},
                .metrics_file = scratch_.Path("metrics"),
                .save_file = scratch_.Path("weights"),
                .checkpoints = {.folder = scratch_.Path("saved"), .resume = true}};
  }

  static Arrays Rows() {
    return {{"x", RandomArray({DType::kFloat32, {14, 5}}, 1)},
            {"labels", RandomArray({DType::kInt64, {14}}, 2, 0, 2)}};
  }

  // Returns the weights.
  Arrays TrainTo(int steps, int ranks, const std::string& strategy = "fsdp") {
    options_.steps = steps;
    run_.planning.search.strategy = ParseStrategy(strategy);
    log_.clear();
    RunLocalWorld(ranks, [&](World& world) {
      const TrainResult result = Train(
          Ranks(world, [&](const std::string& line) { log_ += line + "\n"; }), run_, options_);
      if (world.rank() == 0) result_ = result;
    });
    Arrays weights;
    for (const auto& [name, stored] : ReadSafetensors(options_.save_file))
      weights[name] = ReadArray(stored);
    return weights;
  }

  Arrays Unbroken(int steps, int ranks) {
    const CheckpointOptions saving = std::exchange(options_.checkpoints, {});
    Arrays weights = TrainTo(steps, ranks);
    options_.checkpoints = saving;
    return weights;
  }

  static void ExpectNear(const Arrays& actual, const Arrays& expected, double tolerance) {
    ASSERT_EQ(actual.size(), expected.size());
    for (const auto& [name, values] : expected)
      EXPECT_TRUE(ArraysNear(actual.at(name), values, tolerance)) << name;
  }

  std::vector<std::string> Entries() const {
    std::vector<std::string> names;
    for (const fs::path& entry : fs::directory_iterator(scratch_.Path("saved")))
      names.push_back(entry.filename());
    return names;
  }

  static auto Fails(const std::string& reason) {
    return ThrowsMessage<SharedError>(HasSubstr(reason));
  }

  const Scratch scratch_;
  RunOptions run_ = Scenario([](GraphBuilder& b) { Build(b, 6); }).run;
  TrainOptions options_;
  TrainResult result_;
  std::string log_;
};

TEST_F(Checkpointing, ResumesBitForBitWhereverTheStateLay) {
  run_.job.precision = DType::kBFloat16;
  const Arrays expected = Unbroken(9, 2);
  run_.planning.search.offload = Offload{.optimizer = true};
  TrainTo(3, 2);
  EXPECT_THAT(log_, HasSubstr("\n  host  "));
  run_.planning.search.offload = Offload();
  TrainTo(6, 2);
  run_.planning.search.offload = Offload{.optimizer = true, .activations = true};
  ExpectNear(TrainTo(9, 2), expected, 0);
  EXPECT_EQ(result_.steps_taken, 3);
}

TEST_F(Checkpointing, ResumesBitForBitOnTheSamePlanInEveryPrecision) {
  for (const DType precision : {DType::kFloat32, DType::kBFloat16, DType::kFloat16}) {
    run_.job.precision = precision;
    run_.seed = 7;
    const Arrays expected = Unbroken(10, 2);
    fs::remove_all(scratch_.Path("saved"));
    options_.checkpoints.every = 1;  // So the one that it resumed from is removed on the way.
    TrainTo(5, 2);
    run_.seed = 0;
    ExpectNear(TrainTo(10, 2), expected, 0);
    EXPECT_EQ(result_.steps_taken, 5);
    EXPECT_THAT(Entries(), UnorderedElementsAre("lock", "step-00000009", "step-00000010"));
  }
}

TEST_F(Checkpointing, ResumesInFp8UnlessItIsToldAnotherPrecision) {
  const RunOptions plain = Scenario([](GraphBuilder& b) {
                             const Value x = Dense(FloatInput(b, {4, 5}), "in", 32);
                             b.Output(Dense(Dense(x, "layer", 32), "head", 3));
                           }).run;
  run_.job.load = plain.job.load;
  const RunOptions by_default = run_;
  run_.job.precision = DType::kBFloat16;
  run_.job.fp8 = true;
  const Arrays expected = Unbroken(6, 2);
  TrainTo(3, 2);
  run_ = by_default;
  ExpectNear(TrainTo(6, 2), expected, 0);
  EXPECT_THAT(log_, HasSubstr("`precision=fp8`"));
  run_.job.precision = DType::kBFloat16;
  TrainTo(7, 2);
  EXPECT_THAT(log_, HasSubstr("`precision` is now bf16, in place of the checkpoint's fp8"));
}

TEST_F(Checkpointing, EveryOptimizerResumesOnAnyRanksAndPlan) {
  run_.job.precision = DType::kFloat64;
  for (const auto& [name, optimizer] : OptimizersByName()) {
    SCOPED_TRACE(name);
    run_.job.optimizer = optimizer;
    const Arrays expected = Unbroken(10, 1);
    fs::remove_all(scratch_.Path("saved"));
    int steps = 0;
    Arrays weights;
    for (const auto& [ranks, strategy] :
         {std::pair(4, "random:1"), {3, "random:2"}, {2, "grid:pp=2"}, {4, "fsdp"}, {1, "auto"}}) {
      weights = TrainTo(steps += 2, ranks, strategy);
      EXPECT_EQ(result_.steps_taken, 2);
    }
    ExpectNear(weights, expected, 1e-6);  // They are saved as float32.
  }
}

TEST_F(Checkpointing, StoresEachElementThatTrainsOnce) {
  TrainTo(1, 4, "data");
  int64_t elements = 0;
  for (const fs::path& file : fs::directory_iterator(scratch_.Path("saved/step-00000001"))) {
    if (file.extension() != ".safetensors") continue;
    for (const auto& [name, stored] : ReadSafetensors(file)) elements += NumElements(stored.shape);
  }
  EXPECT_EQ(elements, 3 * (40 + 1 + 48 + 6));
}

TEST_F(Checkpointing, HoldsAFrozenWeightThatNoFileHas) {
  const auto solo = MakeSoloWorld();
  const Ranks ranks(*solo);
  {
    Session session(ranks, run_);
    session.SetParameter("frozen", Filled({6, 3}, 0.25));
    Checkpoints(session, options_.checkpoints, {}).Save({.steps = 1});
  }
  Session session(ranks, run_);
  Checkpoints(session, options_.checkpoints, {}).Restore();
  EXPECT_TRUE(AllNear(*session.Parameter("frozen"), 0.25));
}

TEST_F(Checkpointing, ADamagedOneIsNamedAndTheOneBeforeItIsUsed) {
  const Arrays expected = Unbroken(6, 2);
  options_.checkpoints.every = 2;
  TrainTo(4, 2);
  const std::string file = scratch_.Path("saved/step-00000004/rank-00001.safetensors");
  std::fstream(file).seekp(-2, std::ios::end).write("\1\2", 2);
  ExpectNear(TrainTo(6, 2), expected, 0);
  EXPECT_THAT(log_, HasSubstr(file));
  EXPECT_EQ(result_.steps_taken, 4);
  EXPECT_THAT(Entries(), UnorderedElementsAre("lock", "step-00000004", "step-00000004.damaged",
                                              "step-00000006"));
  EXPECT_EQ(std::ranges::count(ReadTextFile(options_.metrics_file, 1 << 20), '\n'), 6);

  for (const char* step : {"4", "6"})
    fs::remove(scratch_.Path(fmt::format("saved/step-0000000{}/manifest.textproto", step)));
  EXPECT_THAT([&] { TrainTo(8, 2); }, Fails("all of its checkpoints are damaged"));
}

TEST_F(Checkpointing, AnotherJobIsRefusedWithTheDifference) {
  TrainTo(1, 1);
  const RunOptions same = run_;
  run_.job.optimizer = JobOptions::Optimizer::kSgd;
  EXPECT_THAT([&] { TrainTo(2, 2); }, Fails("for the optimizer adamw, not sgd"));
  run_ = same;
  run_.job.load = Scenario([](GraphBuilder& b) { Build(b, 7); }).run.job.load;
  EXPECT_THAT([&] { TrainTo(2, 2); }, Fails("whose 'a.weight' is [8,6], not [8,7]"));
  run_ = same;
  options_.checkpoints.resume = false;
  EXPECT_THAT([&] { TrainTo(2, 2); }, Fails("holds a checkpoint of step 1; add `resume`"));
  EXPECT_THAT(Entries(), UnorderedElementsAre("lock", "step-00000001"));
}

TEST_F(Checkpointing, GoesOnWithItsSettings) {
  const RunOptions plain_run = run_;
  const TrainOptions plain{
      .data = options_.data, .save_file = options_.save_file, .checkpoints = options_.checkpoints};
  for (const bool is_sgd : {false, true}) {
    run_.job.optimizer = is_sgd ? JobOptions::Optimizer::kSgd : JobOptions::Optimizer::kAdamW;
    run_.job.momentum = is_sgd ? 0.7 : 0;
    run_.job.precision = DType::kBFloat16;
    run_.job.clip = 0.3;
    run_.job.loss.label_smoothing = 0.1;
    run_.job.no_decay = {"a.*", "six"};
    options_.hyperparameters = {
        {0.1 / 3, LearningRate::Decay::kCosine, 2, 6, 0.01}, 0.2, 1e-3, {0.5, 0.8}};
    options_.shuffle = false;
    options_.checkpoints.every = 1;
    options_.checkpoints.keep = 5;
    const Arrays expected = Unbroken(6, 2);
    fs::remove_all(scratch_.Path("saved"));
    TrainTo(3, 2);
    run_ = plain_run;
    options_ = plain;
    ExpectNear(TrainTo(6, 2), expected, 0);
    EXPECT_EQ(Entries().size(), 1 + 5);
  }
  options_.hyperparameters.learning_rate.peak = 0.25;
  options_.given = {"min-lr"};
  TrainTo(7, 2);
  EXPECT_THAT(log_, HasSubstr("`min-lr` is now 0, in place of the checkpoint's 0.01"));
  EXPECT_THAT(log_, HasSubstr("rate: 0.25, reached at step 2, then falling along a cosine to 0 "));
}

TEST_F(Checkpointing, ABadRowLeavesTheLastWholeStep) {
  options_.shuffle = false;
  const Arrays expected = Unbroken(3, 2);
  for (const bool is_label : {true, false}) {
    fs::remove_all(scratch_.Path("saved"));
    fs::remove(options_.save_file);
    Arrays bad = Rows();
    if (is_label) bad["labels"].values<int64_t>()[9] = 55;
    if (!is_label) bad["x"].values<float>()[9 * 5] = NAN;
    WriteSafetensors(scratch_.Path("data"), bad);
    EXPECT_THAT([&] { TrainTo(3, 2); }, Fails(is_label ? "row 9 of 'labels' holds 55"
                                                       : "Row 9 of the data's 'x' holds nan"));
    EXPECT_THAT(Entries(), UnorderedElementsAre("lock", "step-00000002"));
    EXPECT_FALSE(fs::exists(options_.save_file));
    WriteSafetensors(scratch_.Path("data"), Rows());
    ExpectNear(TrainTo(3, 2), expected, 0);
  }
}

TEST_F(Checkpointing, WeightsThatGiveNoFiniteLossReplaceNothing) {
  options_.checkpoints.every = 1;
  options_.checkpoints.keep = 1;
  TrainTo(1, 2);
  const std::string saved = ReadTextFile(options_.save_file, 1 << 20);
  // The first rate leaves weights that are finite themselves.
  for (const double rate : {1e30, 1e60}) {
    options_.hyperparameters.learning_rate.peak = rate;
    EXPECT_THAT([&] { TrainTo(2, 2); }, Fails("step 2: the loss after its update is not finite"));
    EXPECT_THAT([&] { TrainTo(5, 2); }, Fails("step 3: the loss is not finite"));
    EXPECT_THAT(Entries(), UnorderedElementsAre("lock", "step-00000001"));
    EXPECT_EQ(ReadTextFile(options_.save_file, 1 << 20), saved);
  }
}

TEST_F(Checkpointing, NoWriterTakesWeightsThatAreNotFinite) {
  const auto solo = MakeSoloWorld();
  const Ranks ranks(*solo);
  Session session(ranks, run_);
  session.SetParameter("scalar", Filled({}, 1e6));
  EXPECT_THAT([&] { SaveWeights(session, options_.save_file, DType::kFloat16); },
              Fails("'scalar' overflows float16"));
  session.SetParameter("scalar", Filled({}, INFINITY));
  EXPECT_THAT([&] { SaveWeights(session, options_.save_file); }, Fails("'scalar' is not finite"));
  EXPECT_THAT([&] { Checkpoints(session, options_.checkpoints, {}).Save({.steps = 2}); },
              Fails("step 2 was not saved"));
  EXPECT_FALSE(fs::exists(options_.save_file) || fs::exists(options_.checkpoints.folder));
}

TEST_F(Checkpointing, AFailedWriteLeavesTheEarlierOneWhole) {
  const Arrays expected = Unbroken(3, 2);
  TrainTo(1, 2);
  options_.metrics_file.clear();
  rlimit usual{};
  getrlimit(RLIMIT_FSIZE, &usual);
  const rlimit small{500, usual.rlim_max};
  std::signal(SIGXFSZ, SIG_IGN);
  setrlimit(RLIMIT_FSIZE, &small);
  std::string message;
  try {
    TrainTo(2, 2);
  } catch (const SharedError& error) {
    message = error.what();
  }
  setrlimit(RLIMIT_FSIZE, &usual);
  EXPECT_THAT(message, HasSubstr("step 2 was not saved"));
  EXPECT_THAT(Entries(), UnorderedElementsAre("lock", "step-00000001"));
  ExpectNear(TrainTo(3, 2), expected, 0);
}

TEST_F(Checkpointing, OneRanksWishToStopSavesAndEndsAll) {
  std::atomic<int> asked = 0;
  options_.should_stop = [&] { return ++asked == 7; };
  TrainTo(100, 3);
  EXPECT_TRUE(result_.stopped);
  EXPECT_THAT(Entries(), UnorderedElementsAre("lock", "step-00000003"));
}

}  // namespace
}  // namespace partita
