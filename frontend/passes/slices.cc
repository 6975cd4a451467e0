#include <algorithm>
#include <map>
#include <utility>

#include "frontend/passes/rules.h"
#include "ops_info/ops/functions.h"

namespace partita::frontend {
namespace {

Replacement GatherAsSlice(const Site& site) {
  const Value data = site.inputs[0];
  const int axis = site.attributes.Int("axis");
  const int64_t extent = data.dim(axis);
  std::vector<int64_t> indices = site.inputs[1].tensor().value.ToInts();
  for (int64_t& index : indices) {
    if (index < -extent || index >= extent) {
      throw InputError("index {} is out of range for axis {} of {}", index, axis,
                       ToString(data.shape()));
    }
    if (index < 0) index += extent;
  }
  const int64_t count = indices.size();
  const int64_t step = count > 1 ? indices[1] - indices[0] : 1;
  for (int64_t i = 1; i < count; ++i) {
    if (step == 0 || indices[i] - indices[i - 1] != step) return {};
  }
  // A Gather lets a table stay split by rows, which a Slice does not.
  if (data.tensor().kind == TensorKind::kParameter && count < extent) return {};
  if (IsConstant(data)) return {};
  return {Reshape(Slice(data, axis, indices[0], count, step), site.outputs[0].shape())};
}

// Whether `index` is certainly from 0 to below `limit`.
bool IsBelow(Value index, int64_t limit) {
  if (const std::optional<Site> reshape = ProducerOf(index, "Reshape")) index = reshape->inputs[0];
  const std::optional<Site> top = ProducerOf(index, "TopIndices");
  return top && top->inputs[0].dim(top->attributes.Int("axis")) <= limit;
}

// x[arange(rows), i] may come as flat[i + arange(rows) * length], which hides that each row reads
// only itself.
Replacement GatherWithinRows(const Site& site) {
  const Value data = site.inputs[0];
  const int64_t rows = SizeOf(site.inputs[1]);
  const int64_t length = data.dim(0) / rows;
  const std::optional<Site> sum = ProducerOf(site.inputs[1], "Add");
  if (!sum || site.attributes.Int("axis") != 0 || data.dim(0) != rows * length) return {};
  const int offsets = IsConstant(sum->inputs[0]) ? 0 : 1;
  const Value index = sum->inputs[1 - offsets];
  if (!IsConstant(sum->inputs[offsets]) || SizeOf(sum->inputs[offsets]) != rows ||
      SizeOf(index) != rows || !IsBelow(index, length)) {
    return {};
  }
  const std::vector<int64_t> starts = sum->inputs[offsets].tensor().value.ToInts();
  for (int64_t row = 0; row < rows; ++row) {
    if (starts[row] != row * length) return {};
  }
  const int64_t width = SizeOf(data) / data.dim(0);
  const Value positions = Expand(Reshape(index, {rows, 1, 1}), {rows, 1, width});
  return {Reshape(GatherElements(Reshape(data, {rows, length, width}), positions, 1),
                  site.outputs[0].shape())};
}

Replacement SliceOfConcat(const Site& site) {
  const Part part = *PartOf(site.outputs[0]);
  const std::optional<Site> concat = ProducerOf(part.whole, "Concat");
  if (!concat || concat->attributes.Int("axis") != part.axis) return {};
  int64_t first = part.start;
  int64_t last = part.start + (part.count - 1) * part.step;
  for (const Value& input : concat->inputs) {
    const int64_t extent = input.dim(part.axis);
    if (std::min(first, last) >= 0 && std::max(first, last) < extent) {
      return {Slice(input, part.axis, first, part.count, part.step)};
    }
    first -= extent;
    last -= extent;
  }
  return {};
}

}  // namespace

Replacement SimplifySelections(Rewriter& rewriter, const Site& site) {
  if (site.op == "Gather")
    return IsConstant(site.inputs[1]) ? GatherAsSlice(site) : GatherWithinRows(site);
  if (site.op == "Slice") return SliceOfConcat(site);
  return {};
}

Graph MergeSlices(Graph graph) {
  GraphBuilder builder(std::move(graph));
  // The Slices of each tensor and axis, by where they start.
  std::map<std::pair<TensorId, int>, std::multimap<int64_t, Value>> groups;
  for (const Node& node : builder.graph().nodes) {
    if (node.op != "Slice") continue;
    const Value slice = builder.ValueOf(node.outputs[0]);
    const Part part = *PartOf(slice);
    if (part.step == 1) groups[{part.whole.id(), part.axis}].emplace(part.start, slice);
  }
  for (const auto& [key, slices] : groups) {
    const Value whole = builder.ValueOf(key.first);
    const int axis = key.second;
    std::vector<int64_t> sizes;
    std::vector<TensorId> outputs;
    int64_t covered = 0;
    for (const auto& [start, slice] : slices) {
      if (start != covered) continue;
      sizes.push_back(slice.dim(axis));
      outputs.push_back(slice.id());
      covered += sizes.back();
    }
    if (covered != whole.dim(axis) || sizes.size() < 2) continue;
    Split(whole, axis, sizes);
    // The Split takes over the Slices' tensors, which leaves those nodes unneeded.
    Graph& built = builder.graph();
    built.nodes.back().name = built.nodes[built.tensors[outputs[0]].producer].name;
    built.nodes.back().outputs = outputs;
    for (const TensorId output : outputs) built.tensors[output].producer = built.nodes.size() - 1;
  }
  return Pruned(builder.graph());
}

}  // namespace partita::frontend
