#include <algorithm>
#include <limits>

#include "frontend/onnx/lowerings/lowering.h"

namespace partita::frontend {
namespace {

using Axes = std::vector<int64_t>;
// Keeps the reduced dimensions.
using Reducer = Value (*)(Value x, const Axes& axes);

constexpr double kInfinity = std::numeric_limits<double>::infinity();

Value Sum(Value x, const Axes& axes) { return ReduceSum(x, axes, true); }

Value Largest(Value x, const Axes& axes) {
  if (x.dtype() != DType::kBool) return ReduceMax(x, axes, true);
  return Cast(ReduceMax(Cast(x, DType::kInt64), axes, true), DType::kBool);
}

Value Smallest(Value x, const Axes& axes) {
  if (x.dtype() != DType::kBool) return ReduceMin(x, axes, true);
  return Cast(ReduceMin(Cast(x, DType::kInt64), axes, true), DType::kBool);
}

// The root's slope at 0 is infinite, but PyTorch takes a norm's gradient there as 0.
Value Length(Value x, const Axes& axes) {
  const Value real = Cast(x, DType::kFloat32);
  const Value squares = Sum(real * real, axes);
  const Value zero = ScalarLike(squares, 0);
  const Value is_zero = Binary("Equal", squares, zero);
  const Value root = Unary("Sqrt", Where(is_zero, ScalarLike(squares, 1), squares));
  return Cast(Where(is_zero, zero, root), x.dtype());
}

Value LogSumExp(Value x, const Axes& axes) {
  const Value top = StopGradient(ReduceMax(x, axes, true));
  const Value shift = Where(Unary("IsInf", top), ScalarLike(x, 0), top);
  return Unary("Log", Sum(Unary("Exp", x - shift), axes)) + shift;
}

// Multiplies halves together, which is exact for integers and has a gradient at zeros.
Value Product(Value x, const Axes& axes) {
  for (const int64_t axis : axes) {
    while (x.dim(axis) > 1) {
      const int64_t half = x.dim(axis) / 2;
      const bool is_odd = x.dim(axis) % 2 == 1;
      const Values parts = Split(x, axis, is_odd ? Shape{half, half, 1} : Shape{half, half});
      x = parts[0] * parts[1];
      if (is_odd) x = Concat({x, parts[2]}, axis);
    }
  }
  return x;
}

Values LowerReduction(const NodeContext& node, Reducer reduce, double of_nothing) {
  const Value x = node.In(0);
  Axes axes = NormalizeAxes(node.IntsFrom(1, "axes"), x.rank());
  if (axes.empty() && node.Int("noop_with_empty_axes", 0) == 0) axes = Ascending(x.rank());
  Shape shape;
  for (int d = 0; d < x.rank(); ++d) {
    if (std::ranges::count(axes, d) == 0) {
      shape.push_back(x.dim(d));
    } else if (node.Int("keepdims", 1) != 0) {
      shape.push_back(1);
    }
  }
  if (SizeOf(x) > 0) return {Reshape(reduce(x, axes), shape)};
  return {node.Filled(shape, x.dtype() == DType::kBool ? of_nothing > 0 : of_nothing, x.dtype())};
}

Values LowerArgBest(const NodeContext& node, bool largest) {
  const Value x = node.In(0);
  const int axis = node.Axis(0, x.rank());
  const int64_t last = x.dim(axis) - 1;
  const Value index =
      node.Int("select_last_index", 0) == 0
          ? TopIndices(x, axis, 1, largest)
          : -TopIndices(Slice(x, axis, last, last + 1, -1), axis, 1, largest) + last;
  if (node.Int("keepdims", 1) != 0) return {index};
  return {Reshape(index, Joined(DimsOf(x, 0, axis), DimsOf(x, axis + 1, x.rank())))};
}

Values LowerTopK(NodeContext& node) {
  const Value x = node.In(0);
  const int axis = node.Axis(-1, x.rank());
  const int64_t k = node.KnownInt(1);
  if (k == 0) {
    const Shape shape = WithExtent(x.shape(), axis, 0);
    return {node.Empty(x.dtype(), shape), node.Empty(DType::kInt64, shape)};
  }
  const Value indices = TopIndices(x, axis, k, node.Int("largest", 1) != 0);
  return {GatherElements(x, indices, axis), indices};
}

Values LowerCumSum(NodeContext& node) {
  const Value x = node.In(0);
  return {CumSum(x, NormalizeAxis(node.KnownInt(1), x.rank()), node.Int("exclusive", 0) != 0,
                 node.Int("reverse", 0) != 0)};
}

// Before opset 13, these worked on all the axes from `axis` on.
Values LowerSoftmax(const NodeContext& node, Value (*apply)(Value, int)) {
  const Value x = node.In(0);
  if (node.node().definition >= 13) return {apply(x, node.Axis(-1, x.rank()))};
  const Shape rows = DimsOf(x, 0, node.Axis(1, x.rank()));
  const Value flat = Reshape(x, Joined(rows, {SizeOf(x) / NumElements(rows)}));
  return {Reshape(apply(flat, rows.size()), x.shape())};
}

Values LowerLpNormalization(NodeContext& node) {
  const Value x = node.In(0);
  const Axes axes = {node.Axis(-1, x.rank())};
  const int64_t p = node.Int("p", 2);
  if (p != 1 && p != 2) throw InputError("p is {}; it must be 1 or 2", p);
  const Value norm = p == 1 ? Sum(Unary("Abs", x), axes) : Length(x, axes);
  const Value is_zero = Binary("Equal", norm, ScalarLike(x, 0));
  return {x / Where(is_zero, ScalarLike(x, 1), norm)};
}

}  // namespace

void AddReductionLowerings(LoweringTable& table) {
  const auto add = [&](const std::string& op, Reducer reduce, double of_nothing) {
    table[op] = {
        .lower = [=](NodeContext& node) { return LowerReduction(node, reduce, of_nothing); },
        .since = 1,
        .takes_empty = true};
  };
  add("ReduceL1", [](Value x, const Axes& axes) { return Sum(Unary("Abs", x), axes); }, 0);
  add("ReduceL2", Length, 0);
  add(
      "ReduceLogSum", [](Value x, const Axes& axes) { return Unary("Log", Sum(x, axes)); },
      -kInfinity);
  add("ReduceLogSumExp", LogSumExp, -kInfinity);
  add("ReduceMax", Largest, -kInfinity);
  add(
      "ReduceMean", [](Value x, const Axes& axes) { return ReduceMean(x, axes, true); },
      std::numeric_limits<double>::quiet_NaN());
  add("ReduceMin", Smallest, kInfinity);
  add("ReduceProd", Product, 1);
  add("ReduceSum", Sum, 0);
  add("ReduceSumSquare", [](Value x, const Axes& axes) { return Sum(x * x, axes); }, 0);

  table["ArgMax"] = {[](NodeContext& node) { return LowerArgBest(node, true); }, 1};
  table["ArgMin"] = {[](NodeContext& node) { return LowerArgBest(node, false); }, 1};
  table["CumSum"] = {LowerCumSum};
  table["LogSoftmax"] = {[](NodeContext& node) { return LowerSoftmax(node, LogSoftmax); }, 1};
  table["LpNormalization"] = {LowerLpNormalization, 1};
  table["Softmax"] = {[](NodeContext& node) { return LowerSoftmax(node, Softmax); }, 1};
  table["TopK"] = {LowerTopK, 10};
}

}  // namespace partita::frontend
