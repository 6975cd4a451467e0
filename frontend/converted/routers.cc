#include "frontend/converted/routers.h"

#include <algorithm>
#include <functional>
#include <map>
#include <optional>
#include <utility>
#include <vector>

#include "frontend/passes/match.h"
#include "ops_info/experts_description.h"
#include "ops_info/op_names.h"
#include "ops_info/ops/functions.h"
#include "ops_info/ops/routing.h"
#include "ops_info/step/full_precision.h"

namespace partita::converted {
namespace {

using frontend::ProducerOf;
using frontend::Site;
using frontend::SiteOf;

// It keeps scores that are all 0 from giving NaN.
constexpr double kLeastSum = 1e-20;

// The parameter that `value` is, in whatever shape. Empty if it is none.
Value ParameterOf(Value value) {
  if (const std::optional<Site> reshape = ProducerOf(value, "Reshape")) value = reshape->inputs[0];
  return value.tensor().kind == TensorKind::kParameter ? value : Value();
}

Value ParameterOf(const Site& site) {
  for (const Value input : site.inputs) {
    if (const Value parameter = ParameterOf(input)) return parameter;
  }
  return {};
}

struct Router {
  Site product;             // It scores each expert for each token.
  std::vector<Site> steps;  // In order, from there to the ids and the gates.
};

// The last such product that the ids or the gates are made from, with no other layer between.
std::optional<Router> RouterOf(const Site& layer) {
  const Value ids = layer.inputs[experts_input::kIds];
  const int64_t experts = layer.inputs[experts_input::kUp].dim(0);
  const int64_t scores = ids.dim(0) * ids.dim(1) * experts;
  std::set<NodeId, std::greater<>> waiting = {
      ids.tensor().producer, layer.inputs[experts_input::kGates].tensor().producer};
  std::vector<Site> steps;
  while (!waiting.empty() && *waiting.begin() != kNone) {
    Site site = SiteOf(ids.builder(), waiting.extract(waiting.begin()).value());
    if (site.op == ops::kMatMul) {
      const Value result = site.outputs[0];
      if (frontend::SizeOf(result) != scores || result.rank() == 0 || result.dim(-1) != experts)
        continue;
      std::ranges::reverse(steps);
      return Router{std::move(site), std::move(steps)};
    }
    if (site.op == ops::kExperts) continue;
    for (const Value input : site.inputs) waiting.insert(input.tensor().producer);
    steps.push_back(std::move(site));
  }
  return std::nullopt;
}

// A vector that no gradient trains, and that is added to the scores for the choice.
Value BiasOf(const Site& step, int64_t experts) {
  const Value bias = step.op == "Add" ? ParameterOf(step) : Value();
  return bias && !bias.tensor().trainable && bias.shape() == Shape{experts} ? bias : Value();
}

// Whether it only shifts, scales, caps or reshapes the logits that it reads.
bool KeepsLogits(const Site& step) {
  if (step.op == "Reshape" || step.op == "Tanh" || frontend::OuterScale(step.outputs[0]))
    return true;
  const Value parameter = step.op == "Add" || step.op == "Mul" ? ParameterOf(step) : Value();
  return parameter && parameter.tensor().trainable;
}

// The router's own softmax or its own positive scores, or else the softmax of its logits.
Value SharesOf(const Router& router, const Shape& shape) {
  Value scores = router.product.outputs[0];
  bool are_positive = false;
  for (const Site& step : router.steps) {
    const Value result = step.outputs[0];
    if (std::ranges::count(step.inputs, scores.id(), &Value::id) == 0 ||
        frontend::SizeOf(result) != NumElements(shape) || result.dim(-1) != shape[2]) {
      continue;
    }
    if (step.op == "Softmax" && !are_positive) return Reshape(result, shape);
    const bool squashes = step.op == "Sigmoid" || step.op == "Softplus" || step.op == "Relu";
    if (are_positive ? step.op == "Sqrt" : squashes || KeepsLogits(step)) scores = result;
    are_positive |= squashes;
  }
  scores = Reshape(scores, shape);
  return are_positive ? scores / (ReduceSum(scores, {2}, true) + kLeastSum) : Softmax(scores, 2);
}

// Returns the ids for the experts to read.
Value Mark(const Router& router, Value ids, int64_t experts) {
  GraphBuilder& builder = ids.builder();
  std::vector<Node>& nodes = builder.graph().nodes;
  nodes[router.product.id].attributes.Set(kFullPrecision, 1);
  Value bias;
  for (const Site& step : router.steps) {
    if (ParameterOf(step)) nodes[step.id].attributes.Set(kFullPrecision, 1);
    if (!bias) bias = BiasOf(step, experts);
  }
  const std::string name = nodes[router.product.id].name;
  const GraphBuilder::Scope scope(builder, name.substr(0, name.find('/')));
  return RoutedBy(ids, SharesOf(router, {ids.dim(0), ids.dim(1), experts}), bias);
}

}  // namespace

std::set<std::string> MarkRouters(Graph& graph) {
  const NodeId end = graph.nodes.size();
  GraphBuilder builder(std::move(graph));
  std::set<std::string> weights;
  std::map<TensorId, Value> marked;  // Several layers may follow one choice.
  for (NodeId n = 0; n < end; ++n) {
    if (builder.graph().nodes[n].op != ops::kExperts) continue;
    const Site layer = SiteOf(builder, n);
    const Value ids = layer.inputs[experts_input::kIds];
    const std::optional<Router> router = ids.rank() == 3 ? RouterOf(layer) : std::nullopt;
    if (!router) continue;
    if (const Value weight = ParameterOf(router->product)) weights.insert(weight.tensor().name);
    Value& routed = marked[ids.id()];
    if (!routed) routed = Mark(*router, ids, layer.inputs[experts_input::kUp].dim(0));
    builder.graph().nodes[n].inputs[experts_input::kIds] = routed.id();
  }
  graph = Pruned(builder.graph());
  return weights;
}

}  // namespace partita::converted
