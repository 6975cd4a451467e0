#include <algorithm>

#include "frontend/onnx/lowerings/lowering.h"

namespace partita::frontend {
namespace {

Value FromStart(Value index, int64_t extent) {
  return Where(Binary("Less", index, ScalarLike(index, 0)), index + extent, index);
}

// Whether `index` is just each element's own position along `axis`.
bool CountsAlong(Value index, int axis, int64_t extent) {
  const Value source = Unexpanded(index);
  if (index.dim(axis) != extent || !IsConstant(source) || source.dim(axis) != extent ||
      SizeOf(source) != extent) {
    return false;
  }
  int64_t expected = 0;
  return std::ranges::all_of(source.tensor().value.values<int64_t>(),
                             [&](int64_t position) { return position == expected++; });
}

// The index tuples of GatherND or ScatterND. Leading dimensions that index themselves, as in
// x[arange(batch), i], are left out of them, so that those stay free to be split.
struct Tuples {
  Shape shape;     // One tuple for each element.
  Shape aligned;   // The leading dimensions that the data and the tuples share.
  int64_t extent;  // Of the data's indexed dimensions after those, merged into one.
  Shape trailing;  // The data's dimensions after the indexed ones.
  Value position;  // In the merged dimension; it broadcasts to `shape`.

  Value Merged(Value data) const {
    return Reshape(data, Joined(Joined(aligned, {extent}), trailing));
  }

  // For GatherElements and ScatterElements on the merged data.
  Value PositionPerElement() const {
    const Shape lists = Joined(aligned, {NumElements(shape) / NumElements(aligned)});
    const Value listed = Reshape(Expand(position, shape), Joined(lists, Shape(trailing.size(), 1)));
    return Expand(listed, Joined(lists, trailing));
  }
};

Tuples ReadTuples(const NodeContext& node, int64_t batch_dims) {
  const Value data = node.In(0);
  const Value indices = node.InOfRank(1, 1);
  const int rank = indices.rank() - 1;
  const int64_t length = indices.dim(-1);
  if (batch_dims < 0 || batch_dims > rank || batch_dims + length > data.rank() ||
      DimsOf(data, 0, batch_dims) != DimsOf(indices, 0, batch_dims) ||
      indices.dtype() != DType::kInt64 || NumElements(DimsOf(indices, 0, rank)) == 0) {
    throw InputError("indices {} do not fit data {}", ToString(indices.tensor().type()),
                     ToString(data.shape()));
  }
  Tuples tuples{.shape = DimsOf(indices, 0, rank),
                .aligned = DimsOf(data, 0, batch_dims),
                .extent = 1,
                .trailing = DimsOf(data, batch_dims + length, data.rank())};
  for (int i = 0; i < length; ++i) {
    const int axis = batch_dims + i;
    const int64_t extent = data.dim(axis);
    const Value index = node.Settled(Reshape(Slice(indices, rank, i, 1), tuples.shape));
    if (!tuples.position && axis < rank && CountsAlong(index, axis, extent)) {
      tuples.aligned.push_back(extent);
      continue;
    }
    if (tuples.position) {
      const Value outer = FromStart(tuples.position, tuples.extent) * extent;
      tuples.position = outer + FromStart(index, extent);
    } else {
      tuples.position = index;
    }
    tuples.extent *= extent;
  }
  if (!tuples.position) tuples.position = node.Filled(tuples.shape, 0, DType::kInt64);
  tuples.position = Unexpanded(node.Settled(tuples.position));
  return tuples;
}

Values LowerGatherND(NodeContext& node) {
  const Tuples tuples = ReadTuples(node, node.Int("batch_dims", 0));
  const int axis = tuples.aligned.size();
  const Value data = tuples.Merged(node.In(0));
  const Shape shape = Joined(tuples.shape, tuples.trailing);
  if (NumElements(DimsOf(tuples.position, 0, axis)) > 1) {
    return {Reshape(GatherElements(data, tuples.PositionPerElement(), axis), shape)};
  }
  const Value shared = Reshape(tuples.position, DimsOf(tuples.position, axis, tuples.shape.size()));
  return {Expand(Gather(data, shared, axis), shape)};
}

std::string ScatterReduction(const NodeContext& node) {
  return node.Choice("reduction", {"none", "add", "mul", "max", "min"});
}

Values LowerScatterND(NodeContext& node) {
  const Value data = node.In(0);
  if (SizeOf(data) == 0 || SizeOf(node.In(2)) == 0) return {data};
  const Tuples tuples = ReadTuples(node, 0);
  const Value positions = tuples.PositionPerElement();
  const Value updates = Reshape(node.In(2), positions.shape());
  return {Reshape(ScatterElements(tuples.Merged(data), positions, updates, tuples.aligned.size(),
                                  ScatterReduction(node)),
                  data.shape())};
}

Values LowerGather(NodeContext& node) {
  return {Gather(node.In(0), node.In(1), node.Axis(0, node.In(0).rank()))};
}

Values LowerGatherElements(NodeContext& node) {
  return {GatherElements(node.In(0), node.In(1), node.Axis(0, node.In(0).rank()))};
}

Values LowerScatterElements(NodeContext& node) {
  const Value data = node.In(0);
  if (SizeOf(data) == 0 || SizeOf(node.In(1)) == 0) return {data};
  return {ScatterElements(data, node.In(1), node.In(2), node.Axis(0, data.rank()),
                          ScatterReduction(node))};
}

Values LowerOneHot(NodeContext& node) {
  const Value indices = Cast(node.In(0), DType::kInt64);
  const int64_t depth = node.KnownInt(1);
  if (depth < 1 || node.In(2).shape() != Shape{2}) {
    throw InputError("it needs a positive depth and two values");
  }
  const int axis = node.Axis(-1, indices.rank() + 1);
  Shape shape = indices.shape();
  shape.insert(shape.begin() + axis, 1);
  const Value chosen = Reshape(FromStart(indices, depth), shape);
  const Value hot = Binary("Equal", chosen, node.Iota(depth, axis, shape.size()));
  const Values values = Split(node.builder().Constant(node.Known(2)), 0, {1, 1});
  return {Where(hot, values[1], values[0])};
}

// The shape of the result depends on the values, so these must be known.
Values LowerNonZero(NodeContext& node) {
  const Array x = node.Known(0).CastTo(DType::kBool);
  const int64_t rank = x.shape().size();
  const int64_t count = std::ranges::count(x.values<uint8_t>(), 1);
  RequireTableSize(rank * count);
  std::vector<std::vector<int64_t>> rows(rank);
  Shape index(rank, 0);
  for (const uint8_t set : x.values<uint8_t>()) {
    for (int d = 0; set != 0 && d < rank; ++d) rows[d].push_back(index[d]);
    NextIndex(index, x.shape());
  }
  std::vector<int64_t> values;
  for (const std::vector<int64_t>& row : rows) values.insert(values.end(), row.begin(), row.end());
  return {node.IntConstant({rank, count}, values)};
}

}  // namespace

void AddIndexingLowerings(LoweringTable& table) {
  table["Gather"] = {LowerGather, 1};
  table["GatherElements"] = {LowerGatherElements};
  table["GatherND"] = {LowerGatherND};
  table["NonZero"] = {.lower = LowerNonZero, .takes_empty = true};
  table["OneHot"] = {LowerOneHot};
  table["ScatterElements"] = {.lower = LowerScatterElements, .takes_empty = true};
  table["ScatterND"] = {.lower = LowerScatterND, .takes_empty = true};
}

}  // namespace partita::frontend
