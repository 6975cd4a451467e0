#include "frontend/onnx/roles.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <set>

#include "frontend/class_weights.h"
#include "frontend/onnx/single_numbers.h"
#include "io/glob.h"

namespace partita::frontend {
namespace {

using Names = std::set<std::string>;

struct Uses {
  Names biases;
  Names statistics;
  Names class_weights;
  std::map<std::string, std::string> sources;  // What each Identity's output is a copy of.
  std::map<std::string, std::string> single_parameters;
};

void FindUses(const OnnxGraph& graph, Uses& uses) {
  const Names biased = {"BatchNormalization", "Conv",
                        "ConvTranspose",      "Gemm",
                        "GroupNormalization", "InstanceNormalization",
                        "LayerNormalization"};
  for (const OnnxNode& node : graph.nodes) {
    const auto source = [&](size_t input) {
      const auto copied = uses.sources.find(node.inputs[input]);
      return copied == uses.sources.end() ? node.inputs[input] : copied->second;
    };
    if (node.op == "Identity") uses.sources[node.outputs[0]] = source(0);
    if (biased.contains(node.op) && node.inputs.size() > 2) uses.biases.insert(source(2));
    if (node.op == "BatchNormalization") uses.statistics.insert({source(3), source(4)});
    const bool is_loss =
        node.op == "NegativeLogLikelihoodLoss" || node.op == "SoftmaxCrossEntropyLoss";
    if (is_loss && node.inputs.size() > 2) uses.class_weights.insert(source(2));
    for (const auto& [name, inner] : node.graphs) FindUses(inner, uses);
  }
}

Verdict JudgeByList(const OnnxTensor& tensor, const Names& listed, const Uses& uses) {
  const std::string& name = tensor.stored.name;
  if (listed.contains(name)) return {Role::kParameter, "the exporter lists it", {name}};
  // So the exporter names the bias that it adds to a layer when it folds BatchNorm into it.
  if (uses.biases.contains(name) && name.ends_with("_bias") && tensor.folded_from.empty()) {
    return {Role::kParameter, kBiasOfFoldedBatchNorm};
  }
  std::vector<std::string> origins = tensor.folded_from;
  std::erase_if(origins, [&](const std::string& origin) { return !listed.contains(origin); });
  if (origins.empty()) return {Role::kConstant, "the exporter does not list it as a parameter"};
  return {Role::kParameter, fmt::format("the exporter made it from {}", fmt::join(origins, ", ")),
          origins};
}

Verdict JudgeByShape(const OnnxTensor& tensor, const Uses& uses) {
  if (uses.class_weights.contains(tensor.stored.name))
    return {Role::kConstant, kClassWeightsReason};
  if (NumElements(tensor.stored.shape) > 1) {
    return {Role::kPresumedParameter, "a float tensor of several elements"};
  }
  if (uses.biases.contains(tensor.stored.name)) return {Role::kPresumedParameter, "a bias"};
  // Such as the bias of a Linear(n, 1) on a sequence, which is exported as a plain Add.
  const std::string attribute = tensor.stored.name.substr(tensor.stored.name.rfind('.') + 1);
  if (attribute == "bias" || attribute == "weight")
    return {Role::kPresumedParameter, "named as a parameter of PyTorch's"};
  if (const auto use = uses.single_parameters.find(tensor.stored.name);
      use != uses.single_parameters.end())
    return {Role::kPresumedParameter, use->second};
  return {Role::kConstant, "a single number"};
}

// Single numbers are exponents, epsilons and the like, which a wildcard is not meant to catch.
bool IsUnfrozen(const StoredArray& stored, const std::vector<std::string>& patterns) {
  if (NumElements(stored.shape) > 1) return MatchesAnyGlob(patterns, stored.name);
  return std::ranges::count(patterns, stored.name) > 0;
}

}  // namespace

Verdicts JudgeInitializers(const OnnxModel& model, const ModelOptions& options) {
  const std::vector<std::string>& unfreeze = options.unfreeze;
  Uses uses;
  FindUses(model.graph, uses);
  uses.single_parameters = FindSingleParameters(model.graph);
  // Its exact name makes such a number a constant again, as it makes any other a parameter.
  for (const std::string& name : options.freeze) uses.single_parameters.erase(name);
  Names listed;
  if (model.listed_parameters) {
    listed.insert(model.listed_parameters->begin(), model.listed_parameters->end());
  }
  const Names frozen(model.listed_frozen.begin(), model.listed_frozen.end());
  Verdicts verdicts;
  for (const OnnxTensor& tensor : model.graph.initializers) {
    const StoredArray& stored = tensor.stored;
    if (!IsFloat(stored.dtype) || NumElements(stored.shape) == 0) continue;
    Verdict verdict =
        model.listed_parameters ? JudgeByList(tensor, listed, uses) : JudgeByShape(tensor, uses);
    if (uses.statistics.contains(stored.name)) {
      verdict.MakeStatistic();
    } else if (frozen.contains(stored.name)) {
      verdict = MatchesAnyGlob(unfreeze, stored.name)
                    ? Verdict{Role::kParameter, "`unfreeze`"}
                    : Verdict{Role::kFrozen, "it was exported without requires_grad"};
    } else if (verdict.role == Role::kConstant && IsUnfrozen(stored, unfreeze)) {
      verdict = {Role::kParameter, "`unfreeze`"};
    }
    verdicts[stored.name] = std::move(verdict);
  }
  return verdicts;
}

std::vector<std::string> WithRenamedMatches(const std::vector<std::string>& patterns,
                                            const Verdicts& verdicts) {
  std::vector<std::string> all;
  for (const std::string& pattern : patterns) {
    const auto matches = [&](const std::string& name) { return MatchesGlob(pattern, name); };
    const size_t before = all.size();
    bool matches_a_name = false;
    for (const auto& [name, verdict] : verdicts) {
      if (matches(name)) {
        matches_a_name = true;
      } else if (std::ranges::any_of(verdict.origins, matches)) {
        all.push_back(name);
      }
    }
    // One that matches nothing at all stays, to be refused.
    if (matches_a_name || all.size() == before) all.push_back(pattern);
  }
  return all;
}

}  // namespace partita::frontend
