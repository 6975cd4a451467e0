#include <algorithm>
#include <numeric>

#include "frontend/onnx/lowerings/lowering.h"
#include "frontend/onnx/size_limits.h"

namespace partita::frontend {
namespace {

Values Reshaped(const NodeContext& node, const Shape& shape) {
  const Value x = node.In(0);
  RequireSaneShape(shape);
  if (NumElements(shape) != SizeOf(x)) {
    throw InputError(
        "{} cannot become {}; if the model was exported for other input sizes, use "
        "those or export it with symbolic dimensions",
        ToString(x.shape()), ToString(shape));
  }
  return {SizeOf(x) == 0 ? node.Empty(x.dtype(), shape) : Reshape(x, shape)};
}

Values LowerReshape(NodeContext& node) {
  const Value x = node.In(0);
  Shape shape = node.KnownInts(1);
  for (int d = 0; d < std::ssize(shape); ++d) {
    if (shape[d] == 0 && node.Int("allowzero", 0) == 0) shape[d] = x.dim(d);
  }
  if (const auto open = std::ranges::find(shape, -1); open != shape.end()) {
    *open = 1;
    RequireSaneShape(shape);
    *open = SizeOf(x) / std::max<int64_t>(NumElements(shape), 1);
  }
  return Reshaped(node, shape);
}

Values LowerFlatten(NodeContext& node) {
  const Value x = node.In(0);
  const int axis = node.Int("axis", 1) == x.rank() ? x.rank() : node.Axis(1, x.rank());
  return Reshaped(node, {NumElements(DimsOf(x, 0, axis)), NumElements(DimsOf(x, axis, x.rank()))});
}

Values LowerSqueeze(NodeContext& node) {
  const Value x = node.In(0);
  const std::vector<int64_t> axes = NormalizeAxes(node.IntsFrom(1, "axes"), x.rank());
  Shape shape;
  for (int d = 0; d < x.rank(); ++d) {
    if (axes.empty() ? x.dim(d) != 1 : std::ranges::count(axes, d) == 0) shape.push_back(x.dim(d));
  }
  return Reshaped(node, shape);
}

Values LowerUnsqueeze(NodeContext& node) {
  Shape shape = node.In(0).shape();
  std::vector<int64_t> axes = node.IntsFrom(1, "axes");
  RequireSaneShape(Shape(axes.size(), 1));
  axes = NormalizeAxes(axes, shape.size() + axes.size());
  std::ranges::sort(axes);
  for (const int64_t axis : axes) shape.insert(shape.begin() + axis, 1);
  return Reshaped(node, shape);
}

Values LowerTranspose(NodeContext& node) {
  std::vector<int64_t> reversed(node.In(0).rank());
  std::iota(reversed.rbegin(), reversed.rend(), 0);
  return {Transpose(node.In(0), node.Ints("perm", reversed))};
}

Values LowerExpand(NodeContext& node) {
  const Value x = node.In(0);
  const Shape shape = BroadcastShapes(x.shape(), node.KnownInts(1));
  RequireSaneShape(shape);
  if (NumElements(shape) == 0) return {node.Empty(x.dtype(), shape)};
  return {Expand(WithRank(x, shape.size()), shape)};
}

Values LowerTile(NodeContext& node) {
  const Value x = node.In(0);
  const std::vector<int64_t> repeats = node.KnownInts(1);
  if (std::ssize(repeats) != x.rank()) {
    throw InputError("repeats {} do not fit shape {}", ToString(repeats), ToString(x.shape()));
  }
  Shape stored;
  Shape repeated;
  for (int d = 0; d < x.rank(); ++d) {
    if (repeats[d] != 1) {
      stored.push_back(1);
      repeated.push_back(repeats[d]);
    }
    stored.push_back(x.dim(d));
    repeated.push_back(x.dim(d));
  }
  RequireSaneShape(repeated);
  Shape shape = x.shape();
  for (int d = 0; d < x.rank(); ++d) shape[d] *= repeats[d];
  if (NumElements(shape) == 0) return {node.Empty(x.dtype(), shape)};
  return {Reshape(Expand(Reshape(x, stored), repeated), shape)};
}

int64_t BlockSize(const NodeContext& node) {
  const int64_t block = node.node().attributes.Int("blocksize");
  if (node.In(0).rank() != 4 || block < 1 || block > int64_t{1} << 16) {
    throw InputError("blocks of {} do not fit shape {}", block, ToString(node.In(0).shape()));
  }
  return block;
}

Values LowerDepthToSpace(NodeContext& node) {
  const int64_t b = BlockSize(node);
  const Value x = node.In(0);
  const auto [n, c, h, w] = std::array{x.dim(0), x.dim(1) / (b * b), x.dim(2), x.dim(3)};
  const Value moved = node.Choice("mode", {"DCR", "CRD"}) == "DCR"
                          ? Transpose(Reshape(x, {n, b, b, c, h, w}), {0, 3, 4, 1, 5, 2})
                          : Transpose(Reshape(x, {n, c, b, b, h, w}), {0, 1, 4, 2, 5, 3});
  return {Reshape(moved, {n, c, h * b, w * b})};
}

Values LowerSpaceToDepth(NodeContext& node) {
  const int64_t b = BlockSize(node);
  const Value x = node.In(0);
  const auto [n, c, h, w] = std::array{x.dim(0), x.dim(1), x.dim(2) / b, x.dim(3) / b};
  const Value moved = Transpose(Reshape(x, {n, c, h, b, w, b}), {0, 3, 5, 1, 2, 4});
  return {Reshape(moved, {n, c * b * b, h, w})};
}

}  // namespace

void AddShapeLowerings(LoweringTable& table) {
  table["DepthToSpace"] = {LowerDepthToSpace, 1};
  table["Expand"] = {.lower = LowerExpand, .takes_empty = true};
  table["Flatten"] = {.lower = LowerFlatten, .since = 1, .takes_empty = true};
  table["Reshape"] = {.lower = LowerReshape, .since = 5, .takes_empty = true};
  table["SpaceToDepth"] = {LowerSpaceToDepth, 1};
  table["Squeeze"] = {.lower = LowerSqueeze, .since = 1, .takes_empty = true};
  table["Tile"] = {.lower = LowerTile, .since = 6, .takes_empty = true};
  table["Transpose"] = {LowerTranspose, 1};
  table["Unsqueeze"] = {.lower = LowerUnsqueeze, .since = 1, .takes_empty = true};
}

}  // namespace partita::frontend
