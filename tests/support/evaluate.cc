#include "tests/support/evaluate.h"

#include "ops_info/op_info.h"

namespace partita {

std::vector<Array> EvaluateTensors(const Graph& graph, const std::map<std::string, Array>& leaves) {
  std::vector<Array> values;
  for (const Tensor& tensor : graph.tensors) {
    Array& value = values.emplace_back(tensor.value);
    if (tensor.kind == TensorKind::kComputed || tensor.kind == TensorKind::kConstant) continue;
    const auto found = leaves.find(tensor.name);
    if (found == leaves.end() || found->second.shape() != tensor.shape) {
      throw InputError("'{}' needs a value of shape {}", tensor.name, ToString(tensor.shape));
    }
    value = found->second.CastTo(tensor.dtype);
  }
  for (const Node& node : graph.nodes) {
    std::vector<Array> inputs;
    for (const TensorId t : node.inputs) inputs.push_back(values[t]);
    const std::vector<Array> outputs =
        EvaluateReference(WholeCall(node.op, TypesOf(graph, node)), inputs);
    for (size_t i = 0; i < outputs.size(); ++i) values[node.outputs[i]] = outputs[i];
  }
  return values;
}

std::vector<Array> EvaluateGraph(const Graph& graph, const std::map<std::string, Array>& leaves) {
  const std::vector<Array> values = EvaluateTensors(graph, leaves);
  std::vector<Array> outputs;
  for (const TensorId t : graph.outputs) outputs.push_back(values[t]);
  return outputs;
}

}  // namespace partita
