#include "tests/planner/models.h"

#include <algorithm>
#include <set>

#include "ops_info/ops/experts.h"
#include "ops_info/ops/functions.h"
#include "planner/planner.h"
#include "program/plan/plan_check.h"

namespace partita {
namespace {

Value RoutedLayer(Value x, const std::string& name, const TransformerSize& size) {
  const Value logits = Dense(x, name + ".router", size.experts);
  GraphBuilder& builder = x.builder();
  const GraphBuilder::Scope scope(builder, name);
  const Value ids = TopIndices(logits, 2, size.chosen);
  const ExpertWeights weights{
      builder.Parameter(name + ".up", {size.experts, 2, size.expert_width, size.width}),
      builder.Parameter(name + ".down", {size.experts, size.width, size.expert_width})};
  return Experts(
      x, ids, Softmax(GatherElements(logits, ids, 2), 2), weights,
      [](const std::vector<Value>& parts) { return Unary("Silu", parts[0]) * parts[1]; });
}

}  // namespace

Value Dense(Value x, std::string_view name, int64_t outputs) {
  const GraphBuilder::Scope scope(x.builder(), name);
  return MatMul(x, x.builder().Parameter(fmt::format("{}.weight", name), {x.dim(-1), outputs}));
}

StepGraph StepOf(GraphBuilder& builder, Value output, LossKind loss, DType precision) {
  builder.Output(output);
  return MakeStepGraph(builder.graph(), {{loss}, precision});
}

StepGraph Perceptron(int64_t batch, const std::vector<int64_t>& widths) {
  GraphBuilder builder;
  Value x = builder.Input("x", DType::kFloat32, {batch, widths[0]});
  for (size_t i = 1; i < widths.size(); ++i)
    x = Dense(i == 1 ? x : Unary("Tanh", x), fmt::format("layer{}", i), widths[i]);
  return StepOf(builder, x, LossKind::kMse);
}

StepGraph Transformer(const TransformerSize& size) {
  GraphBuilder builder;
  const Value ids = builder.Input("ids", DType::kInt64, {size.batch, size.sequence});
  const Value positions =
      Slice(builder.Parameter("positions", {2 * size.sequence, size.width}), 0, 0, size.sequence);
  Value x =
      Gather(builder.Parameter("embedding", {size.vocabulary, size.width}), ids, 0) + positions;
  const int64_t head_width = size.width / size.heads;
  for (int layer = 0; layer < size.layers; ++layer) {
    const auto named = [&](std::string_view part) {
      return fmt::format("layer{}.{}", layer, part);
    };
    const auto norm = [&](std::string_view part) {
      return RmsNorm(x, builder.Parameter(named(part), {size.width}), 1e-5);
    };
    const Value normed = norm("norm1");
    const auto project = [&](std::string_view part, int64_t heads) {
      return Reshape(Dense(normed, named(part), heads * head_width),
                     {size.batch, size.sequence, heads, head_width});
    };
    const Value q = project("q", size.heads), k = project("k", size.key_heads),
                v = project("v", size.key_heads);
    const Value mixed = (size.fused_attention ? Attention : UnfusedAttention)(
        q, k, v, {.causal = true, .dropout = size.dropout, .dropout_stream = 2 * layer});
    const Value out = Dense(Reshape(mixed, x.shape()), named("out"), size.width);
    x = x + (size.dropout > 0 ? Dropout(out, size.dropout, 2 * layer + 1) : out);
    if (size.experts > 0 && layer >= size.dense_layers) {
      x = x + RoutedLayer(norm("norm2"), named("experts"), size);
      continue;
    }
    x = x + Dense(Unary("Gelu", Dense(norm("norm2"), named("up"), 4 * size.width)), named("down"),
                  size.width);
  }
  return StepOf(builder, Dense(x, "head", size.vocabulary), LossKind::kCrossEntropy,
                DType::kBFloat16);
}

PlanRequest RequestFor(const StepGraph& step, std::string_view preset, int devices) {
  PlanRequest request{step, *FindPreset(preset), step.batch};
  request.cluster.devices = devices;
  request.options.time_limit_seconds = 1e6;  // No test may depend on the machine's speed.
  return request;
}

PlanResult PlanWith(PlanRequest request, const std::string& strategy) {
  request.options.strategy = ParseStrategy(strategy);
  PlanResult result = FindPlan(request);
  CheckPlan(request.step, result.plan);
  return result;
}

std::string CutsOfOperator(const StepGraph& step, const Plan& plan, const std::string& name) {
  const OperatorId op =
      std::ranges::find(step.operators, name, &Operator::name) - step.operators.begin();
  return ToString(CutsOfInputs(step.KindOf(op), plan.operators.at(op).strategy,
                               plan.devices.stages()[plan.StageOf(op)].mesh));
}

int RecomputedBlocks(const StepGraph& step, const Plan& plan) {
  std::set<int> blocks;
  for (size_t op = 0; op < plan.operators.size(); ++op) {
    if (plan.operators[op].recompute != Recompute::kNone) blocks.insert(step.operators[op].block);
  }
  return blocks.size();
}

}  // namespace partita
