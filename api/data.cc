#include "api/data.h"

#include <algorithm>

#include "ops_info/op_info.h"

namespace partita {
namespace {

// The limit that all of a tensor's values must keep. Where parts of it go to different tables,
// only the largest of their limits holds for all.
std::optional<int64_t> IndexLimitOf(const Graph& graph,
                                    const std::vector<std::vector<NodeId>>& readers, TensorId t) {
  std::optional<int64_t> of_all, of_parts;
  for (const NodeId n : readers[t]) {
    const Node& node = graph.nodes[n];
    const OpInfo& info = InfoOf(node.op);
    const int input = std::ranges::find(node.inputs, t) - node.inputs.begin();
    std::optional<int64_t> limit = info.IndexLimit(TypesOf(graph, node), input);
    if (info.IsView()) limit = IndexLimitOf(graph, readers, node.outputs[0]);
    if (limit) of_all = std::min(of_all.value_or(*limit), *limit);
    if (info.IsView() || !info.SelectsFromFirstInput() || input != 0) continue;
    for (const TensorId output : node.outputs)
      of_parts = std::max(of_parts, IndexLimitOf(graph, readers, output));
  }
  return of_all ? of_all : of_parts;
}

}  // namespace

std::vector<DataField> DataFieldsOf(const Job& job) {
  const Graph& graph = job.step.graph;
  const std::vector<std::vector<NodeId>> readers = Readers(graph);
  std::vector<DataField> fields;
  for (const TensorId t : graph.TensorsOfKind(TensorKind::kInput)) {
    const Tensor& input = graph.tensors[t];
    if (input.name == kRealRowsName) continue;
    DataField& field = fields.emplace_back(
        input.name, input.dtype, Shape(input.shape.begin() + 1, input.shape.end()),
        IndexLimitOf(graph, readers, t), input.name == kLabelsName);
    if (field.is_labels && job.options.loss.kind == LossKind::kCrossEntropy) {
      field.limit = job.model.graph.tensors[job.model.graph.outputs[0]].shape.back();
    }
  }
  return fields;
}

RunOptions WithShapesOf(const DataFiles& data, const Ranks& ranks, RunOptions options) {
  ranks.Together([&] { options.job.model.data_shapes = PeekDataShapes(data.paths); });
  return options;
}

Dataset OpenData(const DataFiles& data, const Session& session) {
  std::optional<Dataset> dataset;
  session.ranks().Together(
      [&] { dataset.emplace(data.paths, DataFieldsOf(session.job()), data.options); });
  return *dataset;
}

Dataset OpenData(const Arrays& data, const Session& session) {
  std::optional<Dataset> dataset;
  session.ranks().Together([&] { dataset = Dataset::InMemory(data, DataFieldsOf(session.job())); });
  return *dataset;
}

}  // namespace partita
