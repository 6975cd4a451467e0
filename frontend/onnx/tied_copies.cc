#include "frontend/onnx/tied_copies.h"

#include <algorithm>
#include <set>
#include <utility>

#include "frontend/onnx/export_changes.h"
#include "frontend/onnx/roles.h"
#include "frontend/same_values.h"

namespace partita::frontend {
namespace {

using Copies = std::map<std::string, TiedCopy>;

// Weights that cannot be read show nothing, and are reported when a run asks for them.
bool IsCopy(const OnnxTensor& original, const OnnxTensor& copy, bool transposed) {
  const auto lazy = [](const OnnxTensor& tensor) {
    return LazyTensor{tensor.stored.shape, [&](const Shard& shard) { return tensor.Read(shard); }};
  };
  try {
    return HoldTheSame(lazy(original), lazy(copy), transposed);
  } catch (const InputError&) {
    return false;
  }
}

// The default exporter notes which parameter each tensor comes from.
Copies FindByOrigin(const OnnxModel& model) {
  const Verdicts verdicts = JudgeInitializers(model, {});
  std::map<std::string, std::vector<const OnnxTensor*>> holders;
  for (const OnnxTensor& tensor : model.graph.initializers) {
    const auto verdict = verdicts.find(tensor.stored.name);
    if (verdict == verdicts.end() || verdict->second.origins.size() != 1) continue;
    const std::string& origin = verdict->second.origins[0];
    if (!IsOnlyRearranged(tensor, origin)) continue;
    std::vector<const OnnxTensor*>& all = holders[origin];
    all.insert(tensor.stored.name == origin ? all.begin() : all.end(), &tensor);
  }
  Copies copies;
  for (const auto& [origin, all] : holders) {
    const StoredArray& first = all[0]->stored;
    for (size_t i = 1; i < all.size(); ++i) {
      // A symmetric matrix fits both ways. A Linear's weight is transposed where it is renamed.
      const bool likely = first.name == origin || first.shape != all[i]->stored.shape;
      for (const bool transposed : {likely, !likely}) {
        if (!IsCopy(*all[0], *all[i], transposed)) continue;
        copies[all[i]->stored.name] = {first.name, transposed};
        break;
      }
    }
  }
  return copies;
}

// A matrix's first few rows and columns. Empty unless they vary enough to tell it from others.
std::vector<double> CornerOf(const OnnxTensor& tensor, bool transposed) {
  constexpr int64_t kSide = 4;
  Shard corner = Shard::Whole(tensor.stored.shape);
  for (std::vector<Span>& dim : corner.dims) dim[0].size = std::min(dim[0].size, kSide);
  try {
    const Array values = tensor.Read(corner);
    std::vector<double> flat = (transposed ? Transposed(values) : values).ToDoubles();
    if (std::ranges::any_of(flat, [](double value) { return value != value; })) return {};
    if (std::set(flat.begin(), flat.end()).size() > std::max<size_t>(flat.size() / 2, 2))
      return flat;
  } catch (const InputError&) {
    return {};
  }
  return {};
}

// The older exporter notes nothing, but it names a Linear's transposed weight "onnx::MatMul_N",
// and keeps the weight itself only if something else reads it too.
Copies FindByValues(const OnnxModel& model) {
  std::multimap<Shape, const OnnxTensor*> named;
  std::multimap<Shape, const OnnxTensor*> renamed;  // By the shape that each had before.
  for (const OnnxTensor& tensor : model.graph.initializers) {
    const auto& [path, offset, dtype, shape, name, byte_float] = tensor.stored;
    if (!IsFloat(dtype) || shape.size() != 2 || NumElements(shape) == 0) continue;
    if (!name.starts_with("onnx::")) named.emplace(shape, &tensor);
    if (name.starts_with("onnx::MatMul_")) renamed.emplace(Shape{shape[1], shape[0]}, &tensor);
  }
  std::map<std::vector<double>, const OnnxTensor*> by_corner;
  for (const auto& [shape, tensor] : named) {
    if (renamed.contains(shape)) by_corner.emplace(CornerOf(*tensor, false), tensor);
  }
  by_corner.erase(std::vector<double>());
  Copies copies;
  for (const auto& [shape, tensor] : renamed) {
    const auto found =
        named.contains(shape) ? by_corner.find(CornerOf(*tensor, true)) : by_corner.end();
    if (found != by_corner.end() && IsCopy(*found->second, *tensor, true))
      copies[tensor->stored.name] = {found->second->stored.name, true};
  }
  return copies;
}

}  // namespace

Copies TieCopies(OnnxModel& model) {
  const Copies copies = model.listed_parameters ? FindByOrigin(model) : FindByValues(model);
  std::vector<OnnxNode> nodes;
  for (OnnxTensor& tensor : model.graph.initializers) {
    const auto found = copies.find(tensor.stored.name);
    if (found == copies.end()) continue;
    const auto& [name, copy] = *found;
    OnnxNode node{.name = name + "/tied",
                  .op = copy.transposed ? "Transpose" : "Reshape",
                  .inputs = {copy.original},
                  .outputs = {name},
                  .definition = 13};
    // The tensor gives way to its shape, which only a Reshape reads.
    const Array shape = Array::FromInts({std::ssize(tensor.stored.shape)}, tensor.stored.shape);
    tensor = {.stored = {.dtype = DType::kInt64, .shape = shape.shape(), .name = name + "/shape"},
              .values = shape};
    if (!copy.transposed) node.inputs.push_back(tensor.stored.name);
    nodes.push_back(std::move(node));
  }
  model.graph.nodes.insert(model.graph.nodes.begin(), nodes.begin(), nodes.end());
  return copies;
}

}  // namespace partita::frontend
