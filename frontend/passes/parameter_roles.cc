#include "frontend/passes/parameter_roles.h"

#include <algorithm>
#include <cmath>
#include <optional>

#include "ops_info/op_info.h"
#include "ops_info/ops/equation.h"

namespace partita::frontend {
namespace {

constexpr Initialization kZeros = {0, 0};
constexpr Initialization kOnes = {1, 0};
constexpr Initialization kEmbedding = {0, 0.02};
constexpr int kMaxDepth = 4;

Initialization ForFanIn(int64_t inputs) { return {0, 1 / std::sqrt(inputs)}; }

bool IsVector(const Shape& shape) {
  return std::ranges::count_if(shape, [](int64_t extent) { return extent > 1; }) <= 1;
}

std::optional<Initialization> ForOperand(const Graph& graph, const Node& node, int input,
                                         const Tensor& parameter) {
  const Shape& shape = graph.tensors[node.inputs[input]].shape;
  if (node.op == "LayerNorm" && input > 0) return input == 1 ? kOnes : kZeros;
  if (node.op == "BatchNorm" && input > 0) return input == 1 || input == 4 ? kOnes : kZeros;
  if (node.op == "Conv" && input == 1) return ForFanIn(NumElements(shape) / shape[0]);
  if (node.op == "ConvGradInput" && input == 1) return ForFanIn(NumElements(shape) / shape[1]);
  if (node.op == "Gather") return kEmbedding;
  if (node.op == "MatMul") {
    const Equation equation = ParseEquation(node.attributes.String("equation"));
    int64_t inputs = 1;
    for (size_t d = 0; d < shape.size(); ++d) {
      if (!HasLetter(equation.output, equation.inputs[input][d])) inputs *= shape[d];
    }
    return ForFanIn(inputs);
  }
  if (!IsVector(parameter.shape)) return std::nullopt;
  if (node.op == "Add" || node.op == "Sub") return kZeros;
  if (node.op == "Mul" || node.op == "Div" || node.op == "Pow") return kOnes;
  return std::nullopt;
}

// The first use that tells, looking through operators that only move elements.
std::optional<Initialization> ByUse(const Graph& graph,
                                    const std::vector<std::vector<NodeId>>& readers,
                                    const Tensor& parameter, TensorId id, int depth) {
  for (const NodeId reader : readers[id]) {
    const Node& node = graph.nodes[reader];
    const int input = std::ranges::find(node.inputs, id) - node.inputs.begin();
    std::optional<Initialization> found = ForOperand(graph, node, input, parameter);
    const OpInfo& info = InfoOf(node.op);
    if (!found && depth > 0 && (info.IsView() || info.SelectsFromFirstInput())) {
      found = ByUse(graph, readers, parameter, node.outputs[0], depth - 1);
    }
    if (found) return found;
  }
  return std::nullopt;
}

// A running mean starts at 0 and a running variance, which alone has squares behind it, at 1.
bool DependsOnSquares(const Graph& graph, TensorId id, int depth) {
  const NodeId producer = graph.tensors[id].producer;
  if (producer == kNone || depth == 0 || graph.tensors[id].shape.size() != 1) return false;
  const Node& node = graph.nodes[producer];
  return node.op == "SquaredDeviation" || std::ranges::any_of(node.inputs, [&](TensorId input) {
           return DependsOnSquares(graph, input, depth - 1);
         });
}

}  // namespace

std::vector<bool> ReachedByGradient(const Graph& graph, const std::vector<TensorId>& roots) {
  std::vector<bool> reached(graph.tensors.size());
  for (const TensorId root : roots) reached[root] = IsFloat(graph.tensors[root].dtype);
  for (auto node = graph.nodes.rbegin(); node != graph.nodes.rend(); ++node) {
    if (std::ranges::none_of(node->outputs, [&](TensorId t) -> bool { return reached[t]; }))
      continue;
    for (int i = 0; i < std::ssize(node->inputs); ++i) {
      const TensorId input = node->inputs[i];
      if (IsFloat(graph.tensors[input].dtype) && InfoOf(node->op).Differentiable(i)) {
        reached[input] = true;
      }
    }
  }
  return reached;
}

std::map<std::string, Initialization> InitializationsByUse(const Graph& graph) {
  const std::vector<std::vector<NodeId>> readers = Readers(graph);
  std::map<std::string, Initialization> found;
  for (const TensorId id : graph.TensorsOfKind(TensorKind::kParameter)) {
    const Tensor& parameter = graph.tensors[id];
    found[parameter.name] = ByUse(graph, readers, parameter, id, kMaxDepth).value_or(kEmbedding);
  }
  for (const StateUpdate& update : graph.updates) {
    found[graph.tensors[update.parameter].name] =
        DependsOnSquares(graph, update.value, 2 * kMaxDepth) ? kOnes : kZeros;
  }
  return found;
}

}  // namespace partita::frontend
