#include <algorithm>
#include <cmath>

#include "frontend/onnx/lowerings/lowering.h"
#include "frontend/onnx/size_limits.h"

namespace partita::frontend {
namespace {

Values LowerConstant(NodeContext& node) {
  const Attributes& attributes = node.node().attributes;
  if (!node.node().tensors.empty()) {
    return {node.builder().Constant(node.node().tensors.begin()->second.ReadWhole())};
  }
  if (attributes.Has("value_float")) {
    return {node.FloatConstant({}, {attributes.Float("value_float")})};
  }
  if (attributes.Has("value_int")) return {node.IntConstant({}, {attributes.Int("value_int")})};
  if (!attributes.Has("value_ints")) throw InputError("only dense numbers are supported");
  const std::vector<int64_t>& values = attributes.Ints("value_ints");
  return {node.IntConstant({std::ssize(values)}, values)};
}

Values LowerConstantOfShape(NodeContext& node) {
  const Shape shape = node.KnownInts(0);
  RequireSaneShape(shape);
  const auto given = node.node().tensors.find("value");
  if (given == node.node().tensors.end()) return {node.Filled(shape, 0, DType::kFloat32)};
  const Array value = given->second.ReadWhole();
  if (value.size() != 1) throw InputError("its value must be one number");
  if (NumElements(shape) == 0) return {node.Empty(value.dtype(), shape)};
  return {Expand(node.builder().Constant(value.Reshaped(Shape(shape.size(), 1))), shape)};
}

Values LowerRange(NodeContext& node) {
  const double start = node.KnownFloat(0);
  const double delta = node.KnownFloat(2);
  if (delta == 0) throw InputError("its step is 0");
  const double length = std::ceil((node.KnownFloat(1) - start) / delta);
  RequireTableSize(length);
  const auto count = static_cast<int64_t>(std::max(length, 0.0));
  if (count == 0) return {node.Empty(node.In(0).dtype(), {0})};
  Array range(WideOf(node.In(0).dtype()), {count});
  if (IsFloat(range.dtype())) {
    for (int64_t i = 0; i < count; ++i) range.values<double>()[i] = start + i * delta;
  } else {
    const uint64_t first = node.KnownInt(0);
    const uint64_t step = node.KnownInt(2);
    for (int64_t i = 0; i < count; ++i) range.values<int64_t>()[i] = first + i * step;
  }
  return {node.builder().Constant(range.CastTo(node.In(0).dtype()))};
}

Values LowerShape(NodeContext& node) {
  const int64_t rank = node.In(0).rank();
  const auto bound = [&](int64_t axis) {
    return std::clamp<int64_t>(axis < 0 ? axis + rank : axis, 0, rank);
  };
  const int64_t begin = bound(node.Int("start", 0));
  const Shape dims = DimsOf(node.In(0), begin, std::max(begin, bound(node.Int("end", rank))));
  return {node.IntConstant({std::ssize(dims)}, dims)};
}

// Each row's diagonal position, moved by `offset`, and each column's position.
std::pair<Value, Value> DiagonalAndColumns(const NodeContext& node, Value x, int64_t offset) {
  const Value rows = node.Iota(x.dim(-2), 0, 2);
  offset = std::clamp(offset, -x.dim(-2), x.dim(-1));
  return {rows + node.IntConstant({}, {offset}), node.Iota(x.dim(-1), 1, 2)};
}

Values LowerTrilu(NodeContext& node) {
  const Value x = node.InOfRank(0, 2);
  const auto [diagonal, columns] = DiagonalAndColumns(node, x, node.Has(1) ? node.KnownInt(1) : 0);
  const Value kept = node.Int("upper", 1) != 0 ? Binary("LessOrEqual", diagonal, columns)
                                               : Binary("LessOrEqual", columns, diagonal);
  if (x.dtype() == DType::kBool) return {Binary("And", kept, x)};
  return {Where(kept, x, ScalarLike(x, 0))};
}

Values LowerEyeLike(NodeContext& node) {
  const Value x = node.InOfRank(0, 2);
  const auto [diagonal, columns] = DiagonalAndColumns(node, x, node.Int("k", 0));
  const int64_t type = node.Int("dtype", 0);
  return {Cast(Binary("Equal", diagonal, columns),
               type == 0 ? x.dtype() : GraphTypeOf(DTypeFromOnnx(type)))};
}

}  // namespace

void AddConstantLowerings(LoweringTable& table) {
  table["Constant"] = {LowerConstant, 1};
  table["ConstantOfShape"] = {.lower = LowerConstantOfShape, .takes_empty = true};
  table["EyeLike"] = {LowerEyeLike};
  table["Range"] = {LowerRange};
  table["Shape"] = {.lower = LowerShape, .since = 1, .takes_empty = true};
  table["Size"] = {
      .lower = [](NodeContext& node) { return Values{node.IntConstant({}, {SizeOf(node.In(0))})}; },
      .since = 1,
      .takes_empty = true};
  table["Trilu"] = {LowerTrilu};
}

}  // namespace partita::frontend
