#include "frontend/model_builder.h"

#include <fmt/ranges.h>

#include <utility>

#include "frontend/stable_hash.h"
#include "frontend/trainable.h"

namespace partita {

ModelBuilder::ModelBuilder(std::string name, ModelOptions options)
    : options_(std::move(options)), model_{.path = std::move(name)} {}

int64_t ModelBuilder::batch() const {
  if (options_.batch) return *options_.batch;
  if (options_.assume_open_dims) return 2;
  throw InputError("{}: the job gives no batch size; set ModelOptions::batch", model_.path);
}

Value ModelBuilder::Parameter(const std::string& name, Shape shape, Initialization start,
                              bool trainable) {
  const Value parameter = GraphBuilder::Parameter(name, shape, trainable);
  model_.initializations[name] = start;
  model_.stored.push_back({name, std::move(shape), trainable, "as the model was built"});
  return parameter;
}

Model ModelBuilder::FinishModel() && {
  model_.graph = Pruned(graph());
  std::string identity;
  for (const TensorId t : model_.graph.TensorsOfKind(TensorKind::kParameter)) {
    const Tensor& parameter = model_.graph.tensors[t];
    if (!model_.initializations.contains(parameter.name)) {
      throw InputError("{}: nothing says how '{}' starts; make it with ModelBuilder::Parameter",
                       model_.path, parameter.name);
    }
    identity += fmt::format(" {}{}", parameter.name, ToString(parameter.shape));
  }
  for (const Node& node : model_.graph.nodes)
    identity += fmt::format(" {}{}", node.op, node.inputs);
  model_.fingerprint = fmt::format("{:016x}", StableHash(identity));
  ApplyFreezing(options_, model_);
  return std::move(model_);
}

}  // namespace partita
