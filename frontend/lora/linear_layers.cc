#include "frontend/lora/linear_layers.h"

#include <algorithm>
#include <map>
#include <string_view>

#include "ops_info/op_info.h"
#include "ops_info/op_names.h"
#include "ops_info/ops/equation.h"

namespace partita::lora {
namespace {

bool Any(const std::vector<TensorId>& tensors, const std::vector<bool>& holds) {
  return std::ranges::any_of(tensors, [&](TensorId t) -> bool { return holds[t]; });
}

std::vector<bool> DependsOnData(const Graph& graph) {
  std::vector<bool> depends(graph.tensors.size());
  for (const TensorId t : graph.TensorsOfKind(TensorKind::kInput)) depends[t] = true;
  for (const Node& node : graph.nodes) {
    for (const TensorId t : node.outputs) depends[t] = Any(node.inputs, depends);
  }
  return depends;
}

// A layer is a product or a convolution with a parameter.
bool IsLayer(const Graph& graph, const Node& node) {
  const KernelFamily family = InfoOf(node.op).Family();
  return (family == KernelFamily::kProduct || family == KernelFamily::kConvolution) &&
         std::ranges::any_of(node.inputs, [&](TensorId t) {
           return graph.tensors[t].kind == TensorKind::kParameter;
         });
}

// For each tensor, whether it is hidden. A head's result leads to no further layer, and a router's
// leads to a choice of the largest values before it meets one.
std::vector<bool> FindHidden(const Graph& graph) {
  std::vector<bool> reaches_layer(graph.tensors.size());
  std::vector<bool> reaches_choice(graph.tensors.size());
  for (auto node = graph.nodes.rbegin(); node != graph.nodes.rend(); ++node) {
    const bool is_layer = IsLayer(graph, *node);
    const bool to_layer = is_layer || Any(node->outputs, reaches_layer);
    const bool to_choice =
        node->op == "TopIndices" || (!is_layer && Any(node->outputs, reaches_choice));
    for (const TensorId t : node->inputs) {
      if (to_layer) reaches_layer[t] = true;
      if (to_choice) reaches_choice[t] = true;
    }
  }
  std::vector<bool> hidden;
  for (size_t t = 0; t < graph.tensors.size(); ++t)
    hidden.push_back(reaches_layer[t] && !reaches_choice[t]);
  return hidden;
}

}  // namespace

std::optional<LinearProduct> AsLinearProduct(const Graph& graph, const Node& node) {
  if (node.op != ops::kMatMul) return std::nullopt;
  const Equation equation = ParseEquation(node.attributes.String("equation"));
  for (const int place : {1, 0}) {
    const std::string& letters = equation.inputs[place];
    const std::string& data = equation.inputs[1 - place];
    if (graph.tensors[node.inputs[place]].kind != TensorKind::kParameter || letters.size() != 2)
      continue;
    const bool has_inputs_first = HasLetter(data, letters[0]);
    const char input = letters[has_inputs_first ? 0 : 1];
    const char output = letters[has_inputs_first ? 1 : 0];
    if (HasLetter(equation.output, input) || HasLetter(data, output)) continue;
    return LinearProduct{
        node.inputs[1 - place], node.inputs[place], data, equation.output, input, output,
        has_inputs_first};
  }
  return std::nullopt;
}

std::string ModuleOfWeight(const std::string& weight) {
  constexpr std::string_view kEnding = ".weight";
  return weight.ends_with(kEnding) ? weight.substr(0, weight.size() - kEnding.size()) : weight;
}

std::vector<LinearLayer> FindLinearLayers(const Model& model) {
  const Graph& graph = model.graph;
  const std::vector<bool> has_data = DependsOnData(graph);
  const std::vector<bool> is_hidden = FindHidden(graph);
  const std::vector<std::vector<NodeId>> readers = Readers(graph);
  std::vector<LinearLayer> layers;
  std::map<TensorId, size_t> layer_of_weight;
  for (NodeId n = 0; n < std::ssize(graph.nodes); ++n) {
    const std::optional<LinearProduct> product = AsLinearProduct(graph, graph.nodes[n]);
    if (!product || !has_data[product->data]) continue;
    const Tensor& weight = graph.tensors[product->weight];
    const bool inputs_first = product->has_inputs_first;
    const auto [entry, is_new] = layer_of_weight.try_emplace(product->weight, layers.size());
    if (is_new) {
      layers.push_back({.module = ModuleOfWeight(weight.name),
                        .weight = weight.name,
                        .inputs = weight.shape[inputs_first ? 0 : 1],
                        .outputs = weight.shape[inputs_first ? 1 : 0],
                        .has_inputs_first = inputs_first,
                        .is_adapted_by_default = false});
    }
    LinearLayer& layer = layers[entry->second];
    if (layer.has_inputs_first != inputs_first) continue;
    layer.products.push_back(n);
    layer.is_adapted_by_default |= is_hidden[graph.nodes[n].outputs[0]];
  }
  for (const auto& [weight, index] : layer_of_weight) {
    LinearLayer& layer = layers[index];
    layer.shares_weight = readers[weight].size() > layer.products.size();
    layer.is_adapted_by_default &= !layer.shares_weight;
    const auto note = model.linear_layers.find(layer.weight);
    if (note == model.linear_layers.end()) continue;
    layer.module = note->second.module;
    layer.is_adapted_by_default &= note->second.is_adapted_by_default;
  }
  return layers;
}

}  // namespace partita::lora
