#include "api/inspect.h"

#include "ops_info/op_info.h"

namespace partita {

Inspection Inspect(const JobOptions& options) {
  ModelOptions model_options = options.model;
  model_options.assume_open_dims = true;
  const Model model = LoadAdaptedModel(options, model_options);
  const Graph& graph = model.graph;
  Inspection result{.stored = model.stored, .warnings = model.warnings};
  result.warnings.insert(result.warnings.end(), model.folds.begin(), model.folds.end());
  for (const TensorId t : graph.TensorsOfKind(TensorKind::kInput))
    result.inputs.push_back({graph.tensors[t].name, graph.tensors[t].type()});
  for (int i = 0; i < std::ssize(graph.outputs); ++i)
    result.outputs.push_back({model.OutputName(i), graph.tensors[graph.outputs[i]].type()});
  for (const StoredTensorNote& note : model.stored)
    (note.trained ? result.trained_elements : result.fixed_elements) += NumElements(note.shape);
  for (const Node& node : graph.nodes) {
    const OpInfo& info = InfoOf(node.op);
    if (info.IsView()) continue;
    const OpTypes types = TypesOf(graph, node);
    result.operators.push_back({node.name, node.op, ToString(info.Factors(types))});
    ++result.operator_counts[node.op];
    result.forward_flops += info.WorkOf(types).flops;
  }
  return result;
}

}  // namespace partita
