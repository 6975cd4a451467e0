// Walks the registry. A sample's graph has a copy of the operator for each strategy, so one run
// tries all those of a mesh.

#include <algorithm>
#include <cmath>
#include <set>

#include "ops_info/fused/parts.h"
#include "tests/support/arrays.h"
#include "tests/support/samples.h"
#include "tests/training/scenario.h"

namespace partita {
namespace {

// The rest serve only gradients, the optimizer and fusion, and run here as parts of those. Routing
// is a mark that no step keeps.
std::vector<std::string> OpsOfModels() {
  const std::set<std::string> internal = {
      "AdamWUpdate", "AddInto",      "AddSquares", "BatchNormSums", "ConvGradWeight", "Dequantize",
      "GatherSum",   "LabelledRows", "Quantize",   "RouteTokens",   "Routing",        "SgdUpdate"};
  std::vector<std::string> ops = RegisteredOps();
  std::erase_if(ops, [&](const std::string& op) {
    return op.ends_with("Grad") || internal.contains(op) || op == "Fused" || HasParts(op);
  });
  return ops;
}

// Weighs each finite element by a number of its own.
Value Weighed(Value output, const Array& expected) {
  GraphBuilder& b = output.builder();
  std::vector<int64_t> finite;
  for (const double value : expected.ToDoubles()) finite.push_back(std::isfinite(value));
  const Value floats = IsFloat(output.dtype()) ? Cast(output, DType::kFloat32)
                                               : Cast(Cast(output, DType::kInt64), DType::kFloat32);
  return Where(b.Constant(Array::FromInts(output.shape(), finite, DType::kBool)), floats,
               ScalarLike(floats, 0)) *
         b.Constant(RandomArray({DType::kFloat32, output.shape()}, 5));
}

std::string InputName(int copy, size_t input) { return fmt::format("copy{}.input{}", copy, input); }

Scenario CopiesOf(const std::string& op, const Sample& sample, int copies) {
  const std::vector<Array> inputs = RandomInputs(op, sample);
  const std::vector<Array> expected = EvaluateReference(CallOf(op, sample), inputs);
  Arrays weights;
  for (int copy = 0; copy < copies; ++copy) {
    for (size_t i = 0; i < inputs.size(); ++i) weights[InputName(copy, i)] = inputs[i];
  }
  const auto build = [=](GraphBuilder& b) {
    Value loss = SumOfAll(FloatInput(b, {1}) * b.Parameter("trained", {1}));
    std::vector<Value> results;
    for (int copy = 0; copy < copies; ++copy) {
      std::vector<Value> operands;
      for (size_t i = 0; i < inputs.size(); ++i) {
        operands.push_back(
            IsFloat(inputs[i].dtype())
                ? Cast(b.Parameter(InputName(copy, i), inputs[i].shape()), inputs[i].dtype())
                : b.Constant(inputs[i]));
      }
      const std::vector<Value> outputs =
          b.ApplyLike({fmt::format("tested{}", copy), op, sample.attributes}, operands);
      for (size_t i = 0; i < outputs.size(); ++i) {
        if (InfoOf(op).IsPrivate(i)) continue;
        results.push_back(Weighed(outputs[i], expected[i]));
        // Attention's second output is only a record for its own gradient.
        if (i == 0 || op != "Attention") loss = loss + SumOfAll(results.back());
      }
    }
    b.Output(loss);
    for (const Value result : results) b.Output(result);
  };
  Scenario scenario(build, LossKind::kModel, weights);
  scenario.keep_outputs = true;
  return scenario;
}

std::vector<OperatorId> Tested(const StepGraph& step) {
  std::vector<OperatorId> ids = RankRange(step.operators.size());
  std::erase_if(ids, [&](OperatorId id) { return !step.operators[id].name.starts_with("tested"); });
  return ids;
}

class EveryStrategy : public testing::TestWithParam<std::string> {};

TEST_P(EveryStrategy, GivesTheUnsplitOutputsAndGradients) {
  const std::string& op = GetParam();
  for (const Sample& sample : InfoOf(op).Samples()) {
    SCOPED_TRACE(Describe(CallOf(op, sample)));
    const StepGraph one = LoadJob(CopiesOf(op, sample, 1).run.job, {.store_outputs = true}).step;
    // A view that only renames its input is no operator.
    const std::vector<OperatorId> tested = Tested(one);
    ASSERT_TRUE(!tested.empty() || InfoOf(op).IsView());
    const int factors = tested.empty() ? 0 : one.KindOf(tested[0]).factors().size();
    for (const std::vector<Mesh>& meshes :
         {std::vector{LineOf(2), LineOf(3), LineOf(4)}, {Mesh({2, 2})}}) {
      const std::vector<Layout> strategies = AllLayouts(meshes[0], factors, false);
      const Scenario scenario = CopiesOf(op, sample, strategies.size());
      const auto edit = [&](const StepGraph& step, Plan& plan) {
        auto next = strategies.begin();
        for (const OperatorId id : Tested(step)) plan.operators[id].strategy = *next++;
      };
      const Outcome alone = TrainAlone(scenario);
      for (const Mesh& mesh : meshes) {
        EXPECT_TRUE(Agree(TrainOn(scenario, {.meshes = {mesh}, .edit = edit}), alone))
            << "on a mesh of " << ToString(mesh);
      }
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Registry, EveryStrategy, testing::ValuesIn(OpsOfModels()),
                         [](const auto& each) { return each.param; });

}  // namespace
}  // namespace partita
