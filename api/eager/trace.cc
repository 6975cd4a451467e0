#include "api/eager/trace.h"

namespace partita::eager {

std::vector<TensorType> TypesOf(const std::vector<Tensor>& tensors) {
  std::vector<TensorType> types;
  for (const Tensor& tensor : tensors) types.push_back(tensor.type());
  return types;
}

Graph Trace(const Function& function, const std::vector<TensorType>& inputs) {
  GraphBuilder builder;
  std::vector<Value> values;
  for (const auto& [dtype, shape] : inputs)
    values.push_back(builder.Parameter(fmt::format("input {}", values.size()), shape,
                                       /*trainable=*/false, dtype));
  for (const Value& output : function(values)) {
    if (!output || &output.builder() != &builder)
      throw InputError("the function returned a value that is not of its own making");
    builder.Output(output);
  }
  const Graph& graph = builder.graph();
  if (!graph.TensorsOfKind(TensorKind::kInput).empty() ||
      graph.TensorsOfKind(TensorKind::kParameter).size() != inputs.size())
    throw InputError("the function made an input or a parameter; pass it a tensor instead");
  return Pruned(graph);
}

Array RandomKeyOf(int64_t seed) { return Array::FromInts({3}, {seed, 0, 0}); }

}  // namespace partita::eager
