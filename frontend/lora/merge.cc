#include "frontend/lora/merge.h"

#include <Eigen/Core>
#include <map>
#include <utility>

namespace partita {
namespace {

using Matrix = Eigen::Matrix<double, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor>;

Eigen::Map<Matrix> AsMatrix(const Array& array) {
  return {array.values<double>().data(), array.shape()[0], array.shape()[1]};
}

class Merger {
 public:
  Merger(const Adapters& adapters, WeightReader weights)
      : adapters_(&adapters), weights_(std::move(weights)) {
    for (const Adapter& adapter : adapters.all) by_weight_[adapter.layer.weight] = &adapter;
  }

  Array operator()(const std::string& name, const Shard& slab) {
    Array values = weights_(name, slab);
    const auto found = by_weight_.find(name);
    if (found == by_weight_.end()) return values;
    if (held_ != found->second) Hold(*found->second);
    const Span& rows = slab.dims[0][0];
    Array merged(DType::kFloat64, slab.LocalShape());
    ConvertElements(values.data(), values.dtype(), merged.data(), merged.dtype(), merged.size());
    AsMatrix(merged).noalias() += left_.middleRows(rows.begin, rows.size) * right_;
    return merged;
  }

 private:
  Matrix Read(const std::string& name, const Shape& shape) const {
    return AsMatrix(weights_(name, Shard::Whole(shape)).CastTo(DType::kFloat64));
  }

  void Hold(const Adapter& adapter) {
    const LinearLayer& layer = adapter.layer;
    const Matrix down = Read(adapter.DownName(), {adapter.rank, layer.inputs});
    const Matrix up =
        adapters_->ScaleOf(adapter) * Read(adapter.UpName(), {layer.outputs, adapter.rank});
    left_ = layer.has_inputs_first ? Matrix(down.transpose()) : up;
    right_ = layer.has_inputs_first ? Matrix(up.transpose()) : down;
    held_ = &adapter;
  }

  const Adapters* adapters_;
  WeightReader weights_;
  std::map<std::string, const Adapter*> by_weight_;
  const Adapter* held_ = nullptr;
  Matrix left_, right_;  // Their product has the layout of that adapter's weight.
};

}  // namespace

void RequireMergeable(const Adapters& adapters) {
  for (const Adapter& adapter : adapters.all) {
    if (!adapter.layer.shares_weight) continue;
    throw InputError(
        "`merge` would change all that reads '{}', and not only the layer '{}'; save the adapters "
        "alone, or leave that layer out of `lora-targets`",
        adapter.layer.weight, adapter.layer.module);
  }
}

WeightReader MergedWeights(const Adapters& adapters, WeightReader weights) {
  return Merger(adapters, std::move(weights));
}

}  // namespace partita
