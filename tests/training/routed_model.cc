#include "tests/training/routed_model.h"

#include <algorithm>
#include <array>
#include <random>

#include "ops_info/ops/experts.h"
#include "ops_info/ops/functions.h"
#include "ops_info/ops/routing.h"
#include "planner/planner.h"
#include "tests/training/random_model.h"

namespace partita {
namespace {

class RoutedModel {
 public:
  RoutedModel(GraphBuilder& builder, uint64_t seed) : builder_(builder), engine_(seed) {}

  void Build() {
    const Shape shape = {5 + Below(4), 2 + Below(4)};
    const Value tokens = builder_.Input("ids", DType::kInt64, shape);
    const Value is_padding =
        Binary("Equal", Reshape(tokens, {shape[0], shape[1], 1}), ScalarLike(tokens, 0));
    Value x = Gather(Weight({9, width_}), tokens, 0);
    for (int layer = 0; layer < 3; ++layer) {
      const GraphBuilder::Scope scope(builder_, fmt::format("layer{}", layer));
      x = x + Unary("Tanh", Layer(RmsNorm(x, Weight({width_}), 0.1), is_padding));
    }
    builder_.Output(MatMul(x, builder_.Parameter("head", {width_, 5})));
  }

 private:
  int64_t Below(size_t count) { return engine_() % count; }

  Value Weight(const Shape& shape) {
    return builder_.Parameter(fmt::format("w{}", weights_++), shape, Below(5) > 0);
  }

  // Some experts are chosen by every token, and others by none.
  Value Leanings(int64_t experts) {
    const double strength = 2.0 * Below(2);
    std::vector<double> leanings(experts);
    for (double& leaning : leanings) leaning = strength * (Below(3) - 1);
    return builder_.Constant(Array::FromDoubles({experts}, leanings, DType::kFloat32));
  }

  Value Layer(Value x, Value is_padding) {
    const int64_t experts = 2 + Below(6), projections = 1 + Below(2), inner = 2 + Below(4);
    const Value scores = Softmax(MatMul(x, Weight({width_, experts})), -1);
    const Value leanings = Leanings(experts);
    const Value ids = TopIndices(scores + leanings, -1, 1 + Below(std::min<int64_t>(experts, 3)));
    ExpertWeights weights{Weight({experts, projections, inner, width_}),
                          Weight({experts, width_, inner})};
    if (Below(2) == 0) {
      weights.up_bias = Weight({experts, projections, inner});
      weights.down_bias = Weight({experts, width_});
    }
    const Value gates = GatherElements(scores, ids, -1);
    return Experts(x, RoutedBy(Where(is_padding, ScalarLike(ids, -1), ids), scores), gates, weights,
                   [](const std::vector<Value>& v) { return Unary("Silu", v[0]) * v.back(); });
  }

  GraphBuilder& builder_;
  std::mt19937_64 engine_;
  const int64_t width_ = 3 + Below(6);
  int weights_ = 0;
};

}  // namespace

void BuildRoutedModel(GraphBuilder& builder, uint64_t seed) { RoutedModel(builder, seed).Build(); }

Plan RandomExchangePlan(const StepGraph& step, const Cluster& cluster, uint64_t seed) {
  SearchOptions options = RandomSearchOptions(cluster.devices / 2, seed);
  Plan plan = FindPlan({step, cluster, step.batch, {}, options}).plan;
  std::mt19937_64 engine(seed);
  plan.exchange = {std::array{0.1, 0.5, 1.0, 2.0}[engine() % 4], engine() % 3 > 0};
  for (OperatorId op = 0; op < std::ssize(step.operators); ++op) {
    const OperatorKind& kind = step.KindOf(op);
    const Mesh& mesh = plan.devices.stages()[plan.StageOf(op)].mesh;
    if (kind.paired_tokens.empty()) continue;
    Layout& strategy = plan.operators[op].strategy;
    const int factors = kind.factors().size();
    while (kind.ExchangeAxes(strategy) == 0 && mesh.axes() > 0) {
      strategy = {};
      for (int axis = 0; axis < mesh.axes(); ++axis)
        strategy = strategy.With(axis, static_cast<int>(engine() % (factors + 1)) - 1);
    }
    // Half of the weights lie as the experts read them, so that gradients add up in place.
    for (int i = 0; i < std::ssize(step.operators[op].inputs); ++i) {
      const TensorId t = step.operators[op].inputs[i];
      if (!step.IsParameter(t) || engine() % 2 == 0) continue;
      const Layout use =
          strategy.Renamed(kind.factors().inputs[i],
                           step.uses[t].has_gradient ? Layout::kPartial : Layout::kReplicated);
      plan.layouts[plan.StageOf(op)].parameters[t] = {use, use.WithoutPartial(), use,
                                                      use.WithoutPartial()};
    }
  }
  return plan;
}

}  // namespace partita
