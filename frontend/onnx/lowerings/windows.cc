// Convolution and pooling.

#include <algorithm>

#include "frontend/onnx/lowerings/lowering.h"

namespace partita::frontend {
namespace {

constexpr int64_t kMaxWindowSetting = int64_t{1} << 24;
// Keeps the product of an extent and a setting well inside an int64.
constexpr int64_t kMaxSpatialExtent = int64_t{1} << 32;

Shape SpatialOf(Value x) { return DimsOf(x, 2, x.rank()); }

// An attribute of `count` numbers from `least` up, which is also their default.
Shape Settings(const NodeContext& node, std::string_view name, size_t count, int64_t least) {
  Shape values = node.Ints(name, Shape(count, least));
  const auto fits = [&](int64_t value) { return value >= least && value <= kMaxWindowSetting; };
  if (values.size() != count || !std::ranges::all_of(values, fits)) {
    throw InputError("{} is {}; it must be {} numbers from {} to {}", name, ToString(values), count,
                     least, kMaxWindowSetting);
  }
  return values;
}

struct Geometry {
  Shape input;
  Shape kernel;
  Window window;
  std::string auto_pad;

  int64_t Reach(int d) const { return window.dilations[d] * (kernel[d] - 1) + 1; }
  int64_t Slack(int d) const {
    return input[d] + window.pads_before[d] + window.pads_after[d] - Reach(d);
  }
  bool PadsToSame() const { return auto_pad.starts_with("SAME"); }
  void SharePadding(int d, int64_t total) {
    const int64_t half = total >> 1;  // Rounds down, also below 0.
    window.pads_before[d] = auto_pad == "SAME_UPPER" ? half : total - half;
    window.pads_after[d] = total - window.pads_before[d];
  }
  // The input positions along `d` under the window of one output position, padding included.
  Shape Taps(int d, int64_t output) const {
    Shape taps(kernel[d]);
    for (int64_t k = 0; k < kernel[d]; ++k) {
      taps[k] = output * window.strides[d] - window.pads_before[d] + k * window.dilations[d];
    }
    return taps;
  }
};

Geometry ReadGeometry(const NodeContext& node, Value weight) {
  const Value x = node.InOfRank(0, 3);
  const size_t count = x.rank() - 2;
  if (weight && weight.rank() != x.rank()) {
    throw InputError("weight {} does not fit input {}", ToString(weight.shape()),
                     ToString(x.shape()));
  }
  for (const Value operand : {x, weight}) {
    if (operand && std::ranges::max(SpatialOf(operand)) > kMaxSpatialExtent) {
      throw InputError("{} has a spatial extent over the limit of 2^32", ToString(operand.shape()));
    }
  }
  const Shape pads = Settings(node, "pads", 2 * count, 0);
  return {SpatialOf(x),
          weight ? SpatialOf(weight) : Settings(node, "kernel_shape", count, 1),
          {Settings(node, "strides", count, 1),
           Settings(node, "dilations", count, 1),
           {pads.begin(), pads.begin() + count},
           {pads.begin() + count, pads.end()}},
          node.Choice("auto_pad", {"NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"})};
}

Geometry ForwardGeometry(const NodeContext& node, Value weight = {}) {
  Geometry geometry = ReadGeometry(node, weight);
  for (int d = 0; geometry.PadsToSame() && d < std::ssize(geometry.input); ++d) {
    const int64_t stride = geometry.window.strides[d];
    const int64_t last_start = (geometry.input[d] - 1) / stride * stride;
    geometry.SharePadding(d,
                          std::max<int64_t>(last_start + geometry.Reach(d) - geometry.input[d], 0));
  }
  return geometry;
}

// Rounding up is more padding at the end, unless the last window would lie wholly in padding.
Geometry WithCeilMode(const NodeContext& node, Geometry geometry) {
  for (int d = 0; node.Int("ceil_mode", 0) != 0 && d < std::ssize(geometry.input); ++d) {
    const int64_t stride = geometry.window.strides[d];
    const int64_t extra = (stride - geometry.Slack(d) % stride) % stride;
    if (geometry.Slack(d) + extra < geometry.input[d] + geometry.window.pads_before[d]) {
      geometry.window.pads_after[d] += extra;
    }
  }
  return geometry;
}

Values WithBias(const NodeContext& node, Value y) {
  return {node.Has(2) ? y + AlongAxis(node.In(2), 1, y.rank()) : y};
}

Values LowerConv(NodeContext& node) {
  const Value x = node.In(0);
  const Value weight = node.In(1);
  const Geometry geometry = ForwardGeometry(node, weight);
  const int64_t groups = node.Int("group", 1);
  if (x.dim(1) % weight.dim(1) != 0 || x.dim(1) / weight.dim(1) != groups) {
    throw InputError("weight {} in {} groups does not fit input {}", ToString(weight.shape()),
                     groups, ToString(x.shape()));
  }
  return WithBias(node, Conv(x, weight, geometry.window));
}

// The whole result, cut or padded with zeros. For what the primitive's padding cannot express.
Value FitAxis(Value y, int axis, int64_t before, int64_t after) {
  const int64_t skipped = std::max<int64_t>(before, 0);
  const int64_t kept = y.dim(axis) - skipped - std::max<int64_t>(after, 0);
  if (kept < 1) throw InputError("its pads leave nothing of axis {}", axis);
  const Value cut = Slice(y, axis, skipped, kept);
  if (before >= 0 && after >= 0) return cut;
  return Unslice(cut, axis, skipped - before, y.dim(axis) - before - after);
}

Values LowerConvTranspose(NodeContext& node) {
  Geometry geometry = ReadGeometry(node, node.In(1));
  Window& window = geometry.window;
  const int count = geometry.input.size();
  const Shape extra = Settings(node, "output_padding", count, 0);
  const bool has_shape = node.node().attributes.Has("output_shape");
  Shape output = Settings(node, "output_shape", count, 1);
  Shape whole(count);
  bool is_direct = true;
  for (int d = 0; d < count; ++d) {
    whole[d] = window.strides[d] * (geometry.input[d] - 1) + geometry.Reach(d);
    if (has_shape || geometry.PadsToSame()) {
      if (!has_shape) output[d] = geometry.input[d] * window.strides[d];
      geometry.SharePadding(d, whole[d] + extra[d] - output[d]);
    }
    output[d] = whole[d] + extra[d] - window.pads_before[d] - window.pads_after[d];
    if (output[d] < 1) throw InputError("its pads leave nothing of axis {}", d + 2);
    is_direct &= window.pads_before[d] >= 0 && window.pads_after[d] >= 0;
    is_direct &= extra[d] < window.strides[d];
  }
  const int64_t groups = node.Int("group", 1);
  if (is_direct)
    return WithBias(node, ConvTranspose(node.In(0), node.In(1), window, groups, output));
  const Window unpadded{window.strides, window.dilations, Shape(count, 0), Shape(count, 0)};
  Value y = ConvTranspose(node.In(0), node.In(1), unpadded, groups, whole);
  for (int d = 0; d < count; ++d) {
    y = FitAxis(y, d + 2, window.pads_before[d], window.pads_after[d] - extra[d]);
  }
  return WithBias(node, y);
}

Values LowerAveragePool(NodeContext& node) {
  const Geometry declared = ForwardGeometry(node);
  const Value sum = SumPool(node.In(0), declared.kernel, WithCeilMode(node, declared).window);
  const bool counts_padding = node.Int("count_include_pad", 0) != 0;
  Value counts = ScalarLike(sum, 1);
  for (int d = 0; d < std::ssize(declared.input); ++d) {
    const int64_t low = counts_padding ? -declared.window.pads_before[d] : 0;
    const int64_t end = declared.input[d] + (counts_padding ? declared.window.pads_after[d] : 0);
    RequireTableSize(static_cast<double>(sum.dim(d + 2)) * declared.kernel[d]);
    std::vector<double> along(sum.dim(d + 2));
    for (int64_t o = 0; o < std::ssize(along); ++o) {
      along[o] = std::ranges::count_if(declared.Taps(d, o),
                                       [&](int64_t tap) { return tap >= low && tap < end; });
    }
    counts = counts * AlongAxis(node.FloatConstant({std::ssize(along)}, along), d + 2, sum.rank());
  }
  return {sum / counts};
}

// Where each maximum lies in the flattened input.
Value MaximumIndices(const NodeContext& node, const Geometry& geometry, Value y) {
  const Value x = node.In(0);
  const int count = geometry.input.size();
  const Shape dense = RowMajorStrides(geometry.input);
  // Two tables of [output..., kernel...]: where to read, and what to report.
  Value sources = node.IntConstant({}, {0});
  Value reported = sources;
  for (int d = 0; d < count; ++d) {
    RequireTableSize(static_cast<double>(y.dim(d + 2)) * geometry.kernel[d]);
    Shape taps;
    for (int64_t o = 0; o < y.dim(d + 2); ++o) {
      Shape inside = geometry.Taps(d, o);
      std::erase_if(inside, [&](int64_t tap) { return tap < 0 || tap >= geometry.input[d]; });
      inside.resize(geometry.kernel[d], inside.empty() ? 0 : inside.back());
      taps.insert(taps.end(), inside.begin(), inside.end());
    }
    const Shape shape = WithExtent(Shape(2 * count, 1), count + d, geometry.kernel[d]);
    const Value table = node.IntConstant(WithExtent(shape, d, y.dim(d + 2)), taps);
    const bool by_columns = node.Int("storage_order", 0) != 0;
    sources = sources + table * dense[d];
    reported = reported + table * (by_columns ? NumElements(DimsOf(x, 2, d + 2)) : dense[d]);
  }
  const Shape planes = DimsOf(x, 0, 2);
  const Shape lists = {NumElements(SpatialOf(y)), NumElements(geometry.kernel)};
  const int64_t plane_size = NumElements(geometry.input);
  const Value windows =
      Gather(Reshape(x, Joined(planes, {plane_size})), Reshape(sources, lists), 2);
  const Value choices = Expand(WithRank(Reshape(reported, lists), 4), windows.shape());
  const Value starts = Reshape(node.Iota(NumElements(planes)), Joined(planes, {1, 1})) * plane_size;
  return Reshape(GatherElements(choices, TopIndices(windows, 3, 1), 3) + starts, y.shape());
}

Values LowerMaxPool(NodeContext& node) {
  const Value x = node.In(0);
  const Geometry geometry = WithCeilMode(node, ForwardGeometry(node));
  // The only integers that ONNX pools are of 8 bits, which floats hold exactly.
  const Value y =
      Cast(MaxPool(Cast(x, DType::kFloat32), geometry.kernel, geometry.window), x.dtype());
  if (!node.Wants(1)) return {y};
  return {y, MaximumIndices(node, geometry, y)};
}

Shape SpatialAxes(const NodeContext& node) { return Ascending(node.InOfRank(0, 2).rank() - 2, 2); }

}  // namespace

void AddWindowLowerings(LoweringTable& table) {
  table["AveragePool"] = {LowerAveragePool, 1};
  table["Conv"] = {LowerConv, 1};
  table["ConvTranspose"] = {LowerConvTranspose, 11};
  table["GlobalAveragePool"] = {
      [](NodeContext& node) { return Values{ReduceMean(node.In(0), SpatialAxes(node), true)}; }};
  table["GlobalMaxPool"] = {
      [](NodeContext& node) { return Values{ReduceMax(node.In(0), SpatialAxes(node), true)}; }};
  table["MaxPool"] = {LowerMaxPool, 1};
}

}  // namespace partita::frontend
