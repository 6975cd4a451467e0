#include "ops_info/step/balance.h"

#include <algorithm>
#include <utility>

#include "ops_info/ops/functions.h"
#include "ops_info/ops/routing.h"
#include "ops_info/step/leaves.h"

namespace partita {
namespace {

constexpr std::string_view kImbalanceScope = "loss";
constexpr int kBiasInput = 2;
// Experts pass over a choice with this id.
constexpr int64_t kNoExpert = -1;

// Summed over the rows. `real` is empty where there is no padding, and `ids` leaves that out.
Value Imbalance(Value ids, Value shares, Value real) {
  const GraphBuilder::Scope scope(ids.builder(), kImbalanceScope);
  const int64_t experts = shares.dim(2);
  const Value counts = Cast(ExpertLoad(ids, experts, /*by_row=*/true), shares.dtype());
  const auto squared = [](int64_t n) { return static_cast<double>(n) * n; };
  if (!real) return ReduceSum(shares * (counts * (experts / squared(ids.dim(1)))), {0, 1, 2});
  // Each real token makes as many choices, so their count gives the row's length.
  const Value choices = Binary("Max", ReduceSum(counts, {2}, true), ScalarLike(counts, 1));
  const Value squares = choices * choices;
  const Value weights = counts * (experts * squared(ids.dim(2))) / squares;
  const Value terms = shares * weights;
  return ReduceSum(Where(real, terms, ScalarLike(terms, 0)), {0, 1, 2});
}

class Balancer {
 public:
  Balancer(LossGraph loss, const StepOptions& options)
      : loss_(std::move(loss)), options_(options), builder_(LeavesOf(loss_.graph)) {
    for (TensorId t = 0; t < std::ssize(loss_.graph.tensors); ++t)
      values_.push_back(builder_.ValueOf(t));
  }

  LossGraph Run() && {
    for (const Node& node : loss_.graph.nodes) {
      std::vector<Value> inputs;
      for (const TensorId t : node.inputs) inputs.push_back(values_[t]);
      const std::vector<Value> outputs = node.op == kRoutingOp
                                             ? std::vector<Value>(1, AddRouter(node, inputs))
                                             : builder_.ApplyLike(node, inputs);
      for (size_t i = 0; i < outputs.size(); ++i) values_[node.outputs[i]] = outputs[i];
    }
    for (const auto& [parameter, value] : loss_.graph.updates)
      builder_.Update(values_[parameter], values_[value]);
    Prune();
    return std::move(loss_);
  }

 private:
  Value RealTokens(Value ids) {
    if (!real_) {
      const GraphBuilder::Scope scope(builder_, "loss");
      real_ = Reshape(
          builder_.Input(std::string(kRealTokensName), DType::kBool, {ids.dim(0), ids.dim(1)}),
          {ids.dim(0), ids.dim(1), 1});
    }
    return real_;
  }

  // Returns the ids that the experts are to read.
  Value AddRouter(const Node& mark, const std::vector<Value>& inputs) {
    const Value ids = inputs[0];
    const Value shares = inputs[1];
    if (!options_.training) return ids;
    const Value real = options_.balance.has_padding ? RealTokens(ids) : Value();
    const GraphBuilder::Scope scope(builder_, mark.name);
    const Value counted = real ? Where(real, ids, ScalarLike(ids, kNoExpert)) : ids;
    RouterTotals& router = loss_.routers.emplace_back(mark.name);
    if (std::ssize(inputs) > kBiasInput) router.bias = inputs[kBiasInput].tensor().name;
    router.load = ExpertLoad(counted, shares.dim(2), /*by_row=*/false).id();
    if (options_.balance.has_loss) router.imbalance = Imbalance(counted, shares, real).id();
    // Padding has no label, so it needs no expert. Being all alike, it would crowd a few.
    return options_.loss.kind == LossKind::kCrossEntropy ? counted : ids;
  }

  // The totals follow the model's outputs, so their ids survive.
  void Prune() {
    for (int i = 0; i < loss_.model_outputs; ++i) builder_.Output(values_[loss_.graph.outputs[i]]);
    std::vector<TensorId*> totals;
    for (TensorId* total : {&loss_.loss_sum, &loss_.count, &loss_.correct}) {
      if (*total == kNone) continue;
      *total = values_[*total].id();
      totals.push_back(total);
    }
    for (RouterTotals& router : loss_.routers) {
      totals.push_back(&router.load);
      if (router.imbalance != kNone) totals.push_back(&router.imbalance);
    }
    for (const TensorId* total : totals) builder_.Output(builder_.ValueOf(*total));
    loss_.graph = Pruned(builder_.graph());
    auto next = loss_.graph.outputs.begin() + loss_.model_outputs;
    for (TensorId* total : totals) *total = *next++;
  }

  LossGraph loss_;
  const StepOptions& options_;
  GraphBuilder builder_;
  std::vector<Value> values_;  // For each tensor of the old graph.
  Value real_;
};

}  // namespace

bool HasRouters(const Graph& model) {
  return std::ranges::any_of(model.nodes, [](const Node& node) { return node.op == kRoutingOp; });
}

std::vector<std::string> RoutingBiases(const Graph& model) {
  std::vector<std::string> biases;
  for (const Node& node : model.nodes) {
    if (node.op == kRoutingOp && std::ssize(node.inputs) > kBiasInput)
      biases.push_back(model.tensors[node.inputs[kBiasInput]].name);
  }
  return biases;
}

LossGraph AddBalancing(LossGraph loss, const StepOptions& options) {
  if (!HasRouters(loss.graph)) return loss;
  return Balancer(std::move(loss), options).Run();
}

std::string ImbalanceScope(const RouterTotals& router) {
  return fmt::format("{}/{}/", router.name, kImbalanceScope);
}

std::vector<TensorId> LossTerms(const LossGraph& loss) {
  std::vector<TensorId> terms = {loss.loss_sum};
  for (const RouterTotals& router : loss.routers) {
    if (router.imbalance != kNone) terms.push_back(router.imbalance);
  }
  return terms;
}

}  // namespace partita
