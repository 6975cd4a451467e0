#include "ops_info/ops/window.h"

#include <algorithm>

#include "ops_info/ops/checks.h"

namespace partita {
namespace {

// Keeps every product of two settings well inside an int64.
constexpr int64_t kLargestSetting = int64_t{1} << 30;

void ExpectSettings(std::string_view name, const std::vector<int64_t>& values, size_t count,
                    int64_t least) {
  const auto in_range = [&](int64_t value) { return value >= least && value <= kLargestSetting; };
  if (values.size() != count || !std::ranges::all_of(values, in_range)) {
    throw InputError("{} is {}, but must be {} values from {} to {}", name, ToString(values), count,
                     least, kLargestSetting);
  }
}

}  // namespace

Attributes ToAttributes(const Window& window) {
  return {{"strides", window.strides},
          {"dilations", window.dilations},
          {"pads_before", window.pads_before},
          {"pads_after", window.pads_after}};
}

Window WindowOf(const Attributes& attributes) {
  return {attributes.Ints("strides"), attributes.Ints("dilations"), attributes.Ints("pads_before"),
          attributes.Ints("pads_after")};
}

Shape SpatialOf(const Shape& shape) { return {shape.begin() + 2, shape.end()}; }

Shape WithSpatial(int64_t first, int64_t second, const Shape& spatial) {
  Shape shape = {first, second};
  for (const int64_t extent : spatial) shape.push_back(extent);
  ExpectValidShape(shape);
  return shape;
}

void ExpectImage(const TensorType& type, std::string_view role) {
  ExpectFloat(type, role);
  if (type.shape.size() < 3 || type.shape.size() > 5) {
    throw InputError("{} is {}, but must have 3 to 5 dimensions", role, ToString(type));
  }
}

Shape WindowPositions(const Window& window, const Shape& input, const Shape& kernel) {
  ExpectSettings("the kernel", kernel, input.size(), 1);
  ExpectSettings("strides", window.strides, input.size(), 1);
  ExpectSettings("dilations", window.dilations, input.size(), 1);
  ExpectSettings("pads_before", window.pads_before, input.size(), 0);
  ExpectSettings("pads_after", window.pads_after, input.size(), 0);
  ExpectValidShape(kernel);
  Shape positions;
  for (size_t d = 0; d < input.size(); ++d) {
    const int64_t padded = input[d] + window.pads_before[d] + window.pads_after[d];
    const int64_t reach = window.dilations[d] * (kernel[d] - 1) + 1;
    if (reach > padded) {
      throw InputError(
          "the kernel {} reaches over {} elements, but the input {} has {} with its padding",
          ToString(kernel), reach, ToString(input), padded);
    }
    positions.push_back((padded - reach) / window.strides[d] + 1);
  }
  return positions;
}

std::vector<Tap> TapsOf(const Window& window, const Shape& input, const Shape& kernel) {
  const Shape positions = WindowPositions(window, input, kernel);
  std::vector<Tap> taps;
  Shape position(input.size(), 0);
  Shape element(input.size(), 0);
  Tap tap;
  do {
    tap.kernel = 0;
    do {
      bool inside = true;
      tap.input = 0;
      for (size_t d = 0; d < input.size() && inside; ++d) {
        const int64_t at = position[d] * window.strides[d] + element[d] * window.dilations[d] -
                           window.pads_before[d];
        inside = at >= 0 && at < input[d];
        tap.input = tap.input * input[d] + at;
      }
      if (inside) taps.push_back(tap);
      ++tap.kernel;
    } while (NextIndex(element, kernel));
    ++tap.output;
  } while (NextIndex(position, positions));
  return taps;
}

}  // namespace partita
