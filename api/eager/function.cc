#include "api/eager/function.h"

#include <algorithm>

#include "api/eager/operators.h"
#include "api/eager/trace.h"
#include "ops_info/op_names.h"

namespace partita::eager {

std::vector<Tensor> Run(const Function& function, const std::vector<Tensor>& inputs,
                        const std::optional<Device>& device, int64_t seed) {
  const Graph graph = Trace(function, TypesOf(inputs));
  const Device place = device ? *device : CurrentDevice();
  std::vector<Tensor> values = inputs;
  values.resize(graph.tensors.size());
  std::vector<int> reads_left;
  for (const std::vector<NodeId>& readers : Readers(graph)) reads_left.push_back(readers.size());
  for (const TensorId t : graph.outputs) ++reads_left[t];
  for (const StateUpdate& update : graph.updates) ++reads_left[update.value];
  for (const TensorId t : graph.TensorsOfKind(TensorKind::kConstant))
    values[t] = Tensor(graph.tensors[t].value, place);
  for (const TensorId t : graph.TensorsOfKind(TensorKind::kRandomKey))
    values[t] = Tensor(RandomKeyOf(seed), place);

  for (const Node& node : graph.nodes) {
    std::vector<Tensor> operands;
    for (const TensorId t : node.inputs)
      operands.push_back(--reads_left[t] == 0 ? std::move(values[t]) : values[t]);
    std::vector<Tensor> results = ApplyMany(node.op, operands, node.attributes, place);
    for (size_t i = 0; i < results.size(); ++i) values[node.outputs[i]] = std::move(results[i]);
  }

  // An update must not reach a result that is only a view of its input.
  const auto result = [&](TensorId t) {
    const Tensor value = Apply(ops::kIdentity, {values[t]}, {}, place);
    const auto is_viewed = [&](const StateUpdate& update) {
      return value.SharesStorageWith(inputs[update.parameter]);
    };
    return std::ranges::any_of(graph.updates, is_viewed) ? value.Copy(place) : value;
  };
  std::vector<Tensor> outputs, updated;
  for (const TensorId t : graph.outputs) outputs.push_back(result(t));
  for (const StateUpdate& update : graph.updates) updated.push_back(result(update.value));
  for (size_t i = 0; i < updated.size(); ++i) inputs[graph.updates[i].parameter].Write(updated[i]);
  return outputs;
}

}  // namespace partita::eager
