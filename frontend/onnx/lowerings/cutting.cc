#include <algorithm>
#include <cstdlib>

#include "frontend/onnx/lowerings/lowering.h"

namespace partita::frontend {
namespace {

// The axes that an optional input names, or else the first `count`.
std::vector<int64_t> AxesOrFirst(const NodeContext& node, int input, size_t count) {
  std::vector<int64_t> axes = Ascending(count);
  if (node.Has(input)) axes = node.KnownInts(input);
  if (axes.size() != count) throw InputError("it has {} axes for {} bounds", axes.size(), count);
  return NormalizeAxes(axes, node.In(0).rank());
}

Value SliceAxis(const NodeContext& node, Value x, int axis, int64_t start, int64_t end,
                int64_t step) {
  if (step == 0) throw InputError("a step is 0");
  const int64_t extent = x.dim(axis);
  if (extent == 0) return x;
  step = std::clamp(step, -extent, extent);
  if (start < 0) start += extent;
  if (end < 0) end += extent;
  start = std::clamp<int64_t>(start, 0, step > 0 ? extent : extent - 1);
  end = step > 0 ? std::clamp<int64_t>(end, 0, extent) : std::clamp<int64_t>(end, -1, extent - 1);
  const int64_t distance = std::max<int64_t>(step > 0 ? end - start : start - end, 0);
  const int64_t count = (distance + std::abs(step) - 1) / std::abs(step);
  if (count == 0 || SizeOf(x) == 0)
    return node.Empty(x.dtype(), WithExtent(x.shape(), axis, count));
  return Slice(x, axis, start, count, count == 1 ? 1 : step);
}

Values LowerSlice(NodeContext& node) {
  const std::vector<int64_t> starts = node.KnownInts(1);
  const std::vector<int64_t> ends = node.KnownInts(2);
  const std::vector<int64_t> axes = AxesOrFirst(node, 3, starts.size());
  const std::vector<int64_t> steps = node.Has(4) ? node.KnownInts(4) : Shape(starts.size(), 1);
  if (ends.size() != starts.size() || steps.size() != starts.size()) {
    throw InputError("its starts, ends and steps differ in number");
  }
  Value x = node.In(0);
  for (size_t i = 0; i < axes.size(); ++i) {
    x = SliceAxis(node, x, axes[i], starts[i], ends[i], steps[i]);
  }
  return {x};
}

Values LowerSplit(NodeContext& node) {
  const Value x = node.In(0);
  const int axis = node.Axis(0, x.rank());
  const int64_t count = node.node().outputs.size();
  std::vector<int64_t> sizes = node.IntsFrom(1, "split");
  if (sizes.empty()) {
    const int64_t size = (x.dim(axis) + count - 1) / count;
    for (int64_t i = 0; i < count; ++i) {
      sizes.push_back(std::clamp<int64_t>(x.dim(axis) - i * size, 0, size));
    }
  }
  if (std::ssize(sizes) != count || node.Int("num_outputs", count) != count) {
    throw InputError("its sizes do not match its {} outputs", count);
  }
  return Cut(node, x, axis, sizes);
}

Values LowerConcat(NodeContext& node) {
  const Values parts = node.Inputs();
  return {Join(node, parts, node.Axis(0, std::ranges::max(parts, {}, &Value::rank).rank()))};
}

// Where position `i` of a padded axis reads from.
int64_t PaddingSource(const std::string& mode, int64_t i, int64_t extent) {
  if (mode == "edge" || extent == 1) return std::clamp<int64_t>(i, 0, extent - 1);
  const int64_t period = mode == "wrap" ? extent : 2 * extent - 2;
  const int64_t phase = (i % period + period) % period;
  return phase < extent ? phase : period - phase;
}

Value PadAxis(const NodeContext& node, Value x, int axis, int64_t before, int64_t after) {
  const std::string mode = node.Choice("mode", {"constant", "edge", "reflect", "wrap"});
  RequireTableSize(std::abs(static_cast<double>(before)) + std::abs(static_cast<double>(after)));
  const int64_t kept = x.dim(axis) + std::min<int64_t>(before, 0) + std::min<int64_t>(after, 0);
  if (kept < 1) throw InputError("its pads leave nothing of axis {}", axis);
  x = Slice(x, axis, std::max<int64_t>(-before, 0), kept);
  before = std::max<int64_t>(before, 0);
  after = std::max<int64_t>(after, 0);
  if (before + after == 0) return x;
  if (mode != "constant") {
    RequireTableSize(before + kept + after);
    std::vector<int64_t> sources;
    for (int64_t i = -before; i < kept + after; ++i)
      sources.push_back(PaddingSource(mode, i, kept));
    return Gather(x, node.IntConstant({std::ssize(sources)}, sources), axis);
  }
  const Value fill = node.Has(2) && SizeOf(node.In(2)) > 0 ? node.In(2) : ScalarLike(x, 0);
  if (IsScalar(fill, 0) && IsFloat(x.dtype()))
    return Unslice(x, axis, before, before + kept + after);
  const auto border = [&](int64_t width) {
    return Expand(Reshape(fill, Shape(x.rank(), 1)), WithExtent(x.shape(), axis, width));
  };
  Values parts = {x};
  if (before > 0) parts.insert(parts.begin(), border(before));
  if (after > 0) parts.push_back(border(after));
  return Concat(parts, axis);
}

Values LowerPad(NodeContext& node) {
  Value x = node.In(0);
  if (SizeOf(x) == 0) throw InputError("padding a tensor with no elements is not supported");
  const std::vector<int64_t> pads = node.KnownInts(1);
  const size_t count = node.Has(3) ? SizeOf(node.In(3)) : x.rank();
  if (pads.size() != 2 * count) throw InputError("it has {} pads for {} axes", pads.size(), count);
  const std::vector<int64_t> axes = AxesOrFirst(node, 3, count);
  for (size_t i = 0; i < count; ++i) x = PadAxis(node, x, axes[i], pads[i], pads[count + i]);
  return {x};
}

}  // namespace

void AddCuttingLowerings(LoweringTable& table) {
  table["Concat"] = {.lower = LowerConcat, .since = 4, .takes_empty = true};
  table["Pad"] = {.lower = LowerPad, .since = 11, .takes_empty = true};
  table["Slice"] = {.lower = LowerSlice, .since = 10, .takes_empty = true};
  table["Split"] = {.lower = LowerSplit, .since = 2, .takes_empty = true};
}

}  // namespace partita::frontend
