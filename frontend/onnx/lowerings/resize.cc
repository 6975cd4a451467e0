// Resizing is separable, so each axis is resampled in turn: by a Gather if every output reads one
// input, and otherwise by a product with a constant matrix.

#include <algorithm>
#include <cmath>
#include <numeric>

#include "frontend/onnx/lowerings/lowering.h"

namespace partita::frontend {
namespace {

struct AxisResize {
  int axis = 0;
  int64_t from = 1;
  int64_t to = 1;
  double scale = 1;
};

struct Tap {
  int64_t position = 0;
  double weight = 1;
};

// Where an output position lies on the input's axis.
double SourceOf(const std::string& mode, const AxisResize& resize, int64_t output) {
  const double length = resize.scale * resize.from;
  if (mode == "asymmetric") return output / resize.scale;
  if (mode == "align_corners") return length == 1 ? 0 : output * (resize.from - 1.0) / (length - 1);
  if (mode == "pytorch_half_pixel" && resize.to == 1) return 0;
  const double centered = (output + 0.5) / resize.scale - 0.5;
  if (mode != "half_pixel_symmetric") return centered;
  return centered + resize.from / 2.0 * (1 - resize.to / length);
}

int64_t Nearest(const std::string& mode, double source) {
  // Division leaves a position that is meant to be whole, or half way, a little to one side.
  constexpr double kSlack = 1e-9;
  if (mode == "floor") return std::floor(source + kSlack);
  if (mode == "ceil") return std::ceil(source - kSlack);
  if (mode == "round_prefer_ceil") return std::floor(source + 0.5 + kSlack);
  return std::ceil(source - 0.5 - kSlack);
}

// Keys' cubic convolution kernel.
double CubicWeight(double distance, double a) {
  if (distance <= 1) return ((a + 2) * distance - (a + 3)) * distance * distance + 1;
  return distance < 2 ? a * (((distance - 5) * distance + 8) * distance - 4) : 0;
}

std::vector<Tap> FilterTaps(const NodeContext& node, bool cubic, const AxisResize& resize,
                            double source) {
  const double stretch = node.Int("antialias", 0) != 0 ? std::max(1.0, 1 / resize.scale) : 1;
  const double radius = (cubic ? 2 : 1) * stretch;
  const double a = node.Float("cubic_coeff_a", -0.75);
  const bool excludes_outside = node.Int("exclude_outside", 0) != 0;
  std::vector<Tap> taps;
  double total = 0;
  for (auto i = static_cast<int64_t>(std::ceil(source - radius)); i <= source + radius; ++i) {
    const double distance = std::abs(i - source) / stretch;
    const double weight = cubic ? CubicWeight(distance, a) : 1 - distance;
    if (weight == 0 || (excludes_outside && (i < 0 || i >= resize.from))) continue;
    taps.push_back({i, weight});
    total += weight;
  }
  for (Tap& tap : taps) tap.weight /= total;
  return taps;
}

// Repeating each element is a broadcast, which leaves the axis free to be split.
Value Pick(const NodeContext& node, Value x, const AxisResize& resize, const Shape& positions) {
  const int64_t times = resize.to / resize.from;
  bool repeats = resize.to % resize.from == 0;
  for (int64_t o = 0; repeats && o < resize.to; ++o) repeats = positions[o] == o / times;
  if (!repeats) return Gather(x, node.IntConstant({resize.to}, positions), resize.axis);
  Shape spread = x.shape();
  spread.insert(spread.begin() + resize.axis + 1, 1);
  return Reshape(Expand(Reshape(x, spread), WithExtent(spread, resize.axis + 1, times)),
                 WithExtent(x.shape(), resize.axis, resize.to));
}

Value ResizeAxis(const NodeContext& node, Value x, const AxisResize& resize) {
  const std::string mode = node.Choice("mode", {"nearest", "linear", "cubic"});
  const std::string coordinates = node.Choice(
      "coordinate_transformation_mode",
      {"half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"});
  const auto inside = [&](int64_t i) { return std::clamp<int64_t>(i, 0, resize.from - 1); };
  if (mode == "nearest") {
    const std::string rounding =
        node.Choice("nearest_mode", {"round_prefer_floor", "round_prefer_ceil", "floor", "ceil"});
    Shape positions(resize.to);
    for (int64_t o = 0; o < resize.to; ++o) {
      positions[o] = inside(Nearest(rounding, SourceOf(coordinates, resize, o)));
    }
    return Pick(node, x, resize, positions);
  }
  RequireTableSize(static_cast<double>(resize.from) * resize.to);
  std::vector<double> matrix(resize.from * resize.to);
  for (int64_t o = 0; o < resize.to; ++o) {
    const double source = SourceOf(coordinates, resize, o);
    for (const Tap& tap : FilterTaps(node, mode == "cubic", resize, source)) {
      matrix[o * resize.from + inside(tap.position)] += tap.weight;
    }
  }
  std::string letters(x.rank(), 'a');
  std::iota(letters.begin(), letters.end(), 'a');
  std::string result = letters;
  result[resize.axis] = 'z';
  return Einsum(fmt::format("{},z{}->{}", letters, letters[resize.axis], result),
                {x, node.FloatConstant({resize.to, resize.from}, matrix)});
}

std::vector<AxisResize> ReadResizes(const NodeContext& node) {
  const Value x = node.In(0);
  const Shape axes = NormalizeAxes(node.Ints("axes", Ascending(x.rank())), x.rank());
  const bool by_size = node.Has(3) && SizeOf(node.In(3)) > 0;
  const std::vector<double> targets = node.Known(by_size ? 3 : 2).ToDoubles();
  if (targets.size() != axes.size() || SizeOf(x) == 0) {
    throw InputError("its {} scales or sizes do not fit {}", targets.size(), ToString(x.shape()));
  }
  std::vector<double> scales = targets;
  for (size_t i = 0; by_size && i < axes.size(); ++i) scales[i] /= x.dim(axes[i]);
  const std::string policy =
      node.Choice("keep_aspect_ratio_policy", {"stretch", "not_larger", "not_smaller"});
  if (by_size && policy != "stretch") {
    const auto [least, most] = std::ranges::minmax(scales);
    std::ranges::fill(scales, policy == "not_larger" ? least : most);
  }
  std::vector<AxisResize> resizes;
  for (size_t i = 0; i < axes.size(); ++i) {
    const int64_t from = x.dim(axes[i]);
    const double to = std::floor(scales[i] * from + (by_size ? 0.5 : 0));
    if (!(to >= 1)) throw InputError("it leaves nothing of axis {}", axes[i]);
    if (scales[i] == 1) continue;
    RequireTableSize(to);
    resizes.push_back({static_cast<int>(axes[i]), from, static_cast<int64_t>(to), scales[i]});
  }
  return resizes;
}

Values LowerResize(NodeContext& node) {
  Value x = node.In(0);
  for (const AxisResize& resize : ReadResizes(node)) x = ResizeAxis(node, x, resize);
  return {x};
}

}  // namespace

void AddResizeLowerings(LoweringTable& table) {
  table["Resize"] = {.lower = LowerResize, .since = 11, .takes_empty = true};
}

}  // namespace partita::frontend
