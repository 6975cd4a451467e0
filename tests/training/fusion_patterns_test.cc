// That each pattern is found, and trains as the unfused kernels do.

#include <gmock/gmock.h>

#include <algorithm>

#include "tests/support/arrays.h"
#include "tests/training/scenario.h"

namespace partita {
namespace {

using testing::Contains;
using testing::ElementsAre;
using testing::IsEmpty;
using testing::Not;
using testing::SizeIs;
using Build = std::function<void(GraphBuilder&)>;

// The first rank's program, once it has learnt what the unfused one does under the same plan.
Program Fused(Scenario scenario, DType precision = DType::kFloat32,
              const Placement& placement = {}) {
  scenario.run.job.precision = precision;
  scenario.hyperparameters.learning_rate.peak = 0.1;
  scenario.steps = 2;
  const Outcome fused = TrainOn(scenario, placement);
  scenario.run.job.fuse = false;
  const Outcome unfused = TrainOn(scenario, placement);
  EXPECT_TRUE(Agree(fused, unfused, IsHalf(precision) ? 1e-2 : 1e-5));
  return fused.ranks[0].program;
}

Program Fused(const Build& build, DType precision = DType::kFloat32,
              const Placement& placement = {}) {
  return Fused(Scenario(build), precision, placement);
}

std::vector<Call> CallsOf(const Program& program, std::string_view op = "") {
  std::vector<Call> calls;
  for (const Segment& segment : program.segments) {
    for (const Step& step : segment.steps) {
      const auto* kernel = std::get_if<KernelStep>(&step.action);
      if (kernel != nullptr && (op.empty() || kernel->call->op == op))
        calls.push_back(*kernel->call);
    }
  }
  return calls;
}

// Such as "bias addend Relu", for each FusedMatMul.
std::vector<std::string> Epilogues(const Program& program) {
  std::vector<std::string> all;
  for (const Call& call : CallsOf(program, "FusedMatMul")) {
    std::string& words = all.emplace_back();
    for (const std::string flag : {"has_bias", "has_addend", "wide", "keeps_sum"}) {
      if (call.attributes.Flag(flag)) words += flag.substr(flag.find('_') + 1) + " ";
    }
    words += call.attributes.String("activation");
    if (words.ends_with(' ')) words.pop_back();
  }
  return all;
}

// For each formula over so many elements: how many tensors of that size it reads, and writes.
std::vector<std::pair<int, int>> Passes(const Program& program, int64_t elements) {
  const auto count = [&](const std::vector<TensorType>& types) -> int {
    return std::ranges::count(types, elements, [](const auto& x) { return NumElements(x.shape); });
  };
  std::vector<std::pair<int, int>> passes;
  for (const Call& call : CallsOf(program, "Fused")) {
    if (NumElements(call.attributes.Ints("shape")) == elements)
      passes.emplace_back(count(call.inputs), count(call.outputs));
  }
  return passes;
}

Value Weight(Value x, const std::string& name, const Shape& shape) {
  return x.builder().Parameter(name, shape);
}

Value Norm(Value x, const std::string& name) {
  return LayerNorm(x, Weight(x, name + ".scale", {x.dim(-1)}),
                   Weight(x, name + ".bias", {x.dim(-1)}), 0.1);
}

void BuildTransformer(GraphBuilder& b) {
  const Value table = b.Parameter("table", {11, 8});
  Value x = Gather(table, b.Input("ids", DType::kInt64, {4, 3}), 0);
  std::vector<Value> parts = Split(Dense(Norm(x, "n1"), "qkv", 24), -1, {8, 8, 8});
  for (Value& part : parts) part = Reshape(part, {4, 3, 2, 4});
  const Value heads = Attention(parts[0], parts[1], parts[2], {.scale = 0.2, .causal = true});
  x = x + Dense(Reshape(heads, x.shape()), "out", 8);
  x = x + Dense(Unary("GeluTanh", Dense(Norm(x, "n2"), "up", 16)), "down", 8);
  b.Output(Einsum("bsd,vd->bsv", {Norm(x, "n3"), table}));
}

TEST(Fusion, LeavesNoLoosePassOverATransformersActivations) {
  const Program program = Fused(BuildTransformer, DType::kBFloat16);
  EXPECT_THAT(Epilogues(program), ElementsAre("bias", "bias addend", "bias sum GeluTanh",
                                              "bias addend", "GeluTanhGrad"));
  for (const auto& [op, count] : {std::pair{"AttentionPacked", 1},
                                  {"AttentionPackedGrad", 1},
                                  {"AddLayerNormGrad", 2},
                                  {"FusedCrossEntropy", 1},
                                  {"GatherGradInto", 1},
                                  {"FusedSquares", 1},
                                  {"FusedUpdate", 1},
                                  {"ReduceMax", 0}}) {
    EXPECT_THAT(CallsOf(program, op), SizeIs(count)) << op;
  }
  for (const char* op : {"Add", "Cast"}) {
    for (const Call& call : CallsOf(program, op)) EXPECT_FALSE(IsHalf(call.inputs[0].dtype)) << op;
  }
  // The gradients stay in 16 bits, and the update also writes the weights' copies.
  const Call update = CallsOf(program, "FusedUpdate").at(0);
  EXPECT_EQ(update.inputs.back().dtype, DType::kBFloat16);
  EXPECT_EQ(update.outputs.back().dtype, DType::kBFloat16);
}

TEST(Fusion, CanBeSwitchedOff) {
  Scenario scenario(BuildTransformer);
  scenario.run.job.precision = DType::kFloat32;
  scenario.run.job.fuse = false;
  for (const Call& call : CallsOf(TrainAlone(scenario).ranks[0].program)) {
    EXPECT_THAT(call.op, Not(testing::ContainsRegex("Fused|Packed|AddLayerNorm|GatherGradInto")));
  }
}

TEST(Fusion, UpdatesWithAdamWAndKeepsUndecayedWeightsApart) {
  Scenario scenario([](GraphBuilder& b) {
    b.Output(Dense(Unary("Relu", Dense(FloatInput(b, {6, 5}), "a", 7)), "b", 3));
  });
  scenario.run.job.optimizer = JobOptions::Optimizer::kAdamW;
  scenario.run.job.no_decay = {"*.bias"};
  scenario.run.job.clip = 0.1;
  scenario.hyperparameters.weight_decay = 0.5;
  const Program program = Fused(scenario);
  EXPECT_THAT(CallsOf(program, "FusedUpdate"), SizeIs(2));
  EXPECT_THAT(Epilogues(program), ElementsAre("bias Relu", "bias"));
}

TEST(Fusion, SumsWeightGradientsInFloat32InsideTheirProducts) {
  const Program summed = Fused(BuildTransformer, DType::kBFloat16, {.microbatches = 2});
  EXPECT_THAT(Epilogues(summed), Contains("addend wide").Times(2 * 4));
  const Program reduced = Fused(BuildTransformer, DType::kBFloat16, {.meshes = {LineOf(2)}});
  EXPECT_THAT(Epilogues(reduced), Contains("wide").Times(4));
}

TEST(Fusion, HoldsAcrossRecomputation) {
  for (const Recompute recompute : {Recompute::kWhole, Recompute::kNeeded}) {
    const Program program = Fused(BuildTransformer, DType::kFloat32, {.recompute = recompute});
    EXPECT_THAT(CallsOf(program, "AttentionPackedGrad"), SizeIs(1));
    EXPECT_THAT(CallsOf(program, "FusedCrossEntropy"), SizeIs(1));
  }
}

TEST(Fusion, JoinsASumWithItsNorm) {
  const Program program = Fused([](GraphBuilder& b) {
    const Value x = Dense(FloatInput(b, {6, 5}), "a", 8);
    const Value sum = x + Softmax(x, 1);
    b.Output(sum * Norm(sum, "norm"));
  });
  EXPECT_THAT(CallsOf(program, "AddLayerNorm"), SizeIs(1));
}

TEST(Fusion, NeverStoresAGatesActivation) {
  const Program program = Fused([](GraphBuilder& b) {
    const Value x = Dense(FloatInput(b, {6, 5}), "a", 8);
    const Value gate = Unary("Silu", MatMul(x, Weight(x, "gate", {8, 13})));
    b.Output(Dense(gate * MatMul(x, Weight(x, "up", {8, 13})), "down", 3));
  });
  EXPECT_THAT(Passes(program, 6 * 13), ElementsAre(std::pair(2, 1), std::pair(3, 2)));
  EXPECT_THAT(Epilogues(program), Contains("addend"));
}

TEST(Fusion, DrawsDropoutsMaskInsideAFormulaOnAnyShard) {
  const Build build = [](GraphBuilder& b) {
    const Value x = Dense(FloatInput(b, {4, 6, 5}), "a", 10);
    const GraphBuilder::Scope scope(b, "drop");
    b.Output(Unary("Tanh", Dropout(Unary("Sigmoid", x), 0.4, 3)));
  };
  for (const int dim : {0, 1, 2}) {
    const Program program =
        Fused(build, DType::kFloat32,
              {.meshes = {LineOf(2)}, .cuts = {{"drop*", 0, dim}}, .microbatches = 2});
    EXPECT_THAT(CallsOf(program, "Dropout"), IsEmpty()) << "split along " << dim;
  }
}

Value Normalised(Value x, const std::string& name) {
  const Value y = Conv(x, Weight(x, name, {4, x.dim(1), 1, 1}), {{1, 1}, {1, 1}, {0, 0}, {0, 0}});
  return BatchNorm(y, Weight(x, name + ".scale", {4}), Weight(x, name + ".bias", {4}),
                   StatisticsOfBatch(y), 0.01, /*from_batch=*/true);
}

void BuildResidualBlock(GraphBuilder& b) {
  const Value x = FloatInput(b, {6, 4, 5, 5});
  const Value y = Unary("Relu", Normalised(Unary("Relu", Normalised(x, "a")), "b") + x);
  b.Output(Reshape(SumPool(y, {5, 5}, {{1, 1}, {1, 1}, {0, 0}, {0, 0}}), {6, 4}) * 0.1);
}

TEST(Fusion, PassesOverABatchNormsTensorsAsFewTimesAsItCan) {
  for (const int ranks : {1, 2}) {
    const Program program = Fused(BuildResidualBlock, DType::kFloat32,
                                  {.meshes = {ranks == 1 ? Mesh() : LineOf(ranks)}});
    EXPECT_THAT(CallsOf(program, "BatchMoments"), SizeIs(2));
    // Forward twice, the sums of the second, and the sums and the gradient of the first.
    EXPECT_THAT(Passes(program, 600 / ranks),
                ElementsAre(std::pair(1, 1), std::pair(2, 1), std::pair(3, 1), std::pair(2, 0),
                            std::pair(2, 1)));
  }
}

TEST(Fusion, WritesARunningStatisticInPlaceUnlessItIsReadLater) {
  for (const bool is_read_later : {false, true}) {
    const Program program = Fused([=](GraphBuilder& b) {
      const Value x = Dense(FloatInput(b, {6, 5}), "a", 7);
      const Value running = b.Parameter("running", {7}, /*trainable=*/false);
      b.Update(running, running * 0.9 + ReduceMean(x, {0}) * 0.1);
      b.Output(is_read_later ? Softmax(x, 1) + running : x);
    });
    const auto copies = [](const Step& step) {
      return std::holds_alternative<CopyStep>(step.action);
    };
    EXPECT_EQ(std::ranges::count_if(program.segments[1].steps, copies), is_read_later ? 1 : 0);
  }
}

TEST(Fusion, FindsTheMaximumAmongValuesAsTheyWereStored) {
  Fused(
      [](GraphBuilder& b) {
        const Value x = Dense(FloatInput(b, {16, 9, 5}), "a", 4);
        b.Output(ReduceMax(x * Unary("Sigmoid", x), {1}));
      },
      DType::kBFloat16);
}

TEST(Fusion, WritesTheGradientOfLogitsOverThem) {
  const Program program = Fused(
      [](GraphBuilder& b) { b.Output(Dense(Dense(FloatInput(b, {12, 5}), "a", 4), "head", 131)); },
      DType::kBFloat16);
  const auto overwrites = [](const Step& step) {
    const auto* kernel = std::get_if<KernelStep>(&step.action);
    return kernel != nullptr && kernel->call->op == "FusedCrossEntropy" &&
           step.reads[0] == step.writes[0];
  };
  EXPECT_EQ(std::ranges::count_if(program.segments[1].steps, overwrites), 1);
}

TEST(Fusion, FindsTheCrossEntropyOfAModelThatIsItsOwnLoss) {
  Scenario scenario(
      [](GraphBuilder& b) {
        const Value logits = Dense(FloatInput(b, {6, 5}), "a", 7);
        const Value losses = CrossEntropy(logits, b.Input("y", DType::kInt64, {6}));
        b.Output(SumOfAll(losses * b.Input("weights", DType::kFloat32, {6})) / 6);
      },
      LossKind::kModel);
  scenario.data = {{"x", RandomArray({DType::kFloat32, {6, 5}}, 1)},
                   {"y", Array::FromInts({6}, {0, 6, 2, 3, 3, 1})},
                   {"weights", RandomArray({DType::kFloat32, {6}}, 2)}};
  EXPECT_THAT(CallsOf(Fused(scenario), "FusedCrossEntropy"), SizeIs(1));
}

// A row's weight then depends on its own loss.
TEST(Fusion, LeavesASquaredCrossEntropyAlone) {
  const Scenario scenario(
      [](GraphBuilder& b) {
        const Value logits = Dense(FloatInput(b, {6, 5}), "a", 7);
        const Value losses = CrossEntropy(logits, b.Input("y", DType::kInt64, {6}));
        b.Output(SumOfAll(losses * losses) / 60);
      },
      LossKind::kModel);
  EXPECT_THAT(CallsOf(Fused(scenario), "FusedCrossEntropy"), IsEmpty());
}

}  // namespace
}  // namespace partita
