#include "ops_info/step/parameter_groups.h"

#include <algorithm>
#include <map>
#include <memory>
#include <utility>

#include "ops_info/experts_description.h"
#include "ops_info/op_info.h"
#include "ops_info/ops/routing.h"
#include "ops_info/step/update_kind.h"

namespace partita {
namespace {

// Whether a tensor is, or is made of, parameters and nothing of the data.
std::vector<bool> FindWeights(const StepGraph& step) {
  std::vector<bool> is_weight, has_data;
  for (const Tensor& tensor : step.graph.tensors) {
    is_weight.push_back(tensor.kind == TensorKind::kParameter);
    has_data.push_back(tensor.kind == TensorKind::kInput);
  }
  for (const Operator& op : step.operators) {
    const bool reads_data = std::ranges::any_of(op.inputs, [&](TensorId t) { return has_data[t]; });
    const bool reads_weight =
        std::ranges::any_of(op.inputs, [&](TensorId t) { return is_weight[t]; });
    for (const TensorId t : op.outputs) {
      has_data[t] = reads_data;
      is_weight[t] = reads_weight && !reads_data;
    }
  }
  return is_weight;
}

// Of a layer: whether this input can hold its matrices.
bool HoldsMatrices(KernelFamily family, int input) {
  return family != KernelFamily::kExperts || input == experts_input::kUp ||
         input == experts_input::kDown;
}

}  // namespace

std::vector<ParameterRole> FindParameterRoles(const StepGraph& step) {
  const std::vector<bool> is_weight = FindWeights(step);
  // A layer is a product of weights with data. These follow each tensor towards the loss.
  std::vector<bool> reaches_layer(is_weight.size());
  std::vector<bool> in_hidden_layer(is_weight.size());
  std::vector<bool> used_otherwise(is_weight.size());
  std::vector<bool> in_experts(is_weight.size());
  std::vector<bool> picks_experts(is_weight.size());  // With no layer between.
  for (auto op = step.operators.rbegin(); op != step.operators.rend(); ++op) {
    const auto any = [](const std::vector<TensorId>& tensors, const std::vector<bool>& holds) {
      return std::ranges::any_of(tensors, [&](TensorId t) { return holds[t]; });
    };
    const bool makes_weights = any(op->outputs, is_weight);
    const std::string& name = step.kinds[op->kind]->node().op;
    const KernelFamily family = InfoOf(name).Family();
    const bool multiplies = family == KernelFamily::kProduct ||
                            family == KernelFamily::kConvolution ||
                            family == KernelFamily::kExperts;
    const bool is_layer = multiplies && !makes_weights && any(op->inputs, is_weight);
    const bool is_last = !any(op->outputs, reaches_layer);
    // A router's product scores the experts, as a head does the classes.
    const bool routes = name == kExpertLoadOp || any(op->outputs, picks_experts);
    const bool hidden =
        makes_weights ? any(op->outputs, in_hidden_layer) : is_layer && !is_last && !routes;
    const bool stacks =
        makes_weights ? any(op->outputs, in_experts) : family == KernelFamily::kExperts;
    const bool otherwise = makes_weights ? any(op->outputs, used_otherwise) : !hidden;
    for (int i = 0; i < std::ssize(op->inputs); ++i) {
      const TensorId t = op->inputs[i];
      if (is_layer || !is_last) reaches_layer[t] = true;
      if (routes && !is_layer) picks_experts[t] = true;
      if (hidden) in_hidden_layer[t] = true;
      if (stacks) in_experts[t] = true;
      if (otherwise || !HoldsMatrices(family, i)) used_otherwise[t] = true;
    }
  }
  std::vector<ParameterRole> roles;
  for (size_t t = 0; t < is_weight.size(); ++t) {
    const int rank = step.types[t].rank;
    const bool is_hidden = in_hidden_layer[t] && !used_otherwise[t];
    roles.push_back(is_hidden && rank == 2                   ? ParameterRole::kHiddenMatrix
                    : is_hidden && rank > 2 && in_experts[t] ? ParameterRole::kExpertMatrices
                                                             : ParameterRole::kOther);
  }
  return roles;
}

void AssignUpdates(const StepOptions& options, StepGraph& step) {
  const std::vector<ParameterRole> roles = FindParameterRoles(step);
  const OptimizerOptions& chosen = options.optimizer;
  std::map<std::pair<FactoredType, ParameterGroup>, int> known;
  for (const TensorId t : step.graph.TensorsOfKind(TensorKind::kParameter)) {
    if (!step.uses[t].has_gradient) continue;
    const ParameterGroup group{InfoOf(chosen.kind).Delegate(roles[t]).value_or(chosen.kind),
                               chosen.has_momentum, chosen.decays(step.tensor(t).name)};
    const FactoredType wide = step.types[t].As(AccumulatorOf(step.types[t].dtype));
    const auto [entry, is_new] = known.try_emplace({wide, group}, known.size());
    if (is_new) {
      step.update_kinds.push_back(
          std::make_shared<UpdateKind>(MakeUpdateKind(wide, options.precision, group)));
    }
    step.uses[t].update = entry->second;
    if (step.UpdateOf(t).HasWholePart() && !step.UpdateOf(t).IsStack())
      step.updated_whole.push_back(t);
  }
  std::ranges::stable_sort(step.updated_whole, std::greater(),
                           [&](TensorId t) { return step.UpdateOf(t).whole_flops; });
}

std::string DescribeDelegation(const StepGraph& step, OptimizerKind chosen) {
  std::map<OptimizerKind, int> counts;
  for (const TensorUse& use : step.uses) {
    if (use.update != kNone) ++counts[step.update_kinds[use.update]->group.optimizer];
  }
  const int own = counts[chosen];
  counts.erase(chosen);
  if (counts.empty()) return "";
  std::string text = fmt::format("Of the parameters, {} updates {}", NameOfOptimizer(chosen), own);
  for (const auto& [other, count] : counts)
    text += fmt::format(", and {} {}", NameOfOptimizer(other), count);
  return text;
}

}  // namespace partita
