#include "frontend/onnx/lowerings/lowering.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <numeric>
#include <set>

#include "frontend/onnx/size_limits.h"

namespace partita::frontend {

bool NodeContext::Has(int input) const {
  return input < std::ssize(inputs_) && !node_.inputs[input].empty();
}

Value NodeContext::In(int input) const {
  if (!Has(input)) throw InputError("input {} is missing", input);
  if (inputs_[input].is_sequence || inputs_[input].tensors.empty()) {
    throw InputError("input {} must be a tensor", input);
  }
  return inputs_[input].tensors[0];
}

Value NodeContext::InOfRank(int input, int rank) const {
  const Value x = In(input);
  if (x.rank() < rank) {
    throw InputError("input {} has shape {}, but needs at least {} dimensions", input,
                     ToString(x.shape()), rank);
  }
  return x;
}

Values NodeContext::Inputs() const {
  Values all;
  for (int i = 0; i < std::ssize(inputs_); ++i) all.push_back(In(i));
  return all;
}

Values NodeContext::Sequence(int input) const {
  if (!Has(input) || !inputs_[input].is_sequence) {
    throw InputError("input {} must be a sequence", input);
  }
  return inputs_[input].tensors;
}

bool NodeContext::Wants(int output) const {
  return output < std::ssize(node_.outputs) && !node_.outputs[output].empty();
}

Array NodeContext::Known(int input) const {
  const std::optional<Array> array =
      EvaluateConstant(In(input), kMaxFoldedElements, state_.fixed_values);
  if (!array) {
    throw InputError(
        "input '{}' must be known before the model runs, but depends on data or weights; "
        "partita needs static shapes and settings",
        node_.inputs[input]);
  }
  return *array;
}

std::vector<int64_t> NodeContext::KnownInts(int input) const {
  if (SizeOf(In(input)) > kMaxOnnxParts) {
    throw InputError("input {} lists {} numbers, over the limit of {}", input, SizeOf(In(input)),
                     kMaxOnnxParts);
  }
  return Known(input).ToInts();
}

int64_t NodeContext::KnownInt(int input) const {
  if (SizeOf(In(input)) != 1) throw InputError("input {} must be one number", input);
  return KnownInts(input)[0];
}

double NodeContext::KnownFloat(int input) const {
  if (SizeOf(In(input)) != 1) throw InputError("input {} must be one number", input);
  return Known(input).ToDoubles()[0];
}

std::vector<int64_t> NodeContext::IntsFrom(int input, std::string_view attribute) const {
  return Has(input) ? KnownInts(input) : Ints(attribute, {});
}

int64_t NodeContext::Int(std::string_view name, int64_t otherwise) const {
  return node_.attributes.Has(name) ? node_.attributes.Int(name) : otherwise;
}

double NodeContext::Float(std::string_view name, double otherwise) const {
  return node_.attributes.Has(name) ? node_.attributes.Float(name) : otherwise;
}

std::vector<int64_t> NodeContext::Ints(std::string_view name,
                                       std::vector<int64_t> otherwise) const {
  if (node_.attributes.Has(name)) return node_.attributes.Ints(name);
  return otherwise;
}

std::string NodeContext::Choice(std::string_view name,
                                const std::vector<std::string_view>& choices) const {
  if (!node_.attributes.Has(name)) return std::string(choices[0]);
  const std::string& choice = node_.attributes.String(name);
  if (std::ranges::count(choices, choice) == 0) {
    throw InputError("{} '{}' is not supported; use one of: {}", name, choice,
                     fmt::join(choices, ", "));
  }
  return choice;
}

Value NodeContext::IntConstant(Shape shape, const std::vector<int64_t>& values) const {
  return builder().Constant(Array::FromInts(std::move(shape), values));
}

Value NodeContext::FloatConstant(Shape shape, const std::vector<double>& values) const {
  return builder().Constant(Array::FromDoubles(std::move(shape), values, DType::kFloat32));
}

Value NodeContext::Empty(DType dtype, Shape shape) const {
  RequireSaneShape(shape);
  PARTITA_CHECK(NumElements(shape) == 0);
  return builder().Constant(Array(dtype, std::move(shape)));
}

Value NodeContext::Filled(Shape shape, double value, DType dtype) const {
  RequireSaneShape(shape);
  return NumElements(shape) == 0 ? Empty(dtype, shape) : Full(builder(), shape, value, dtype);
}

Value NodeContext::Iota(int64_t count, int axis, int rank) const {
  RequireTableSize(count);
  return IntConstant(WithExtent(Shape(rank, 1), axis, count), Ascending(count));
}

void RequireTableSize(double count) {
  if (!(count <= kMaxFoldedElements)) {
    throw InputError("it needs a table of {:g} entries, over the limit of {}", count,
                     kMaxFoldedElements);
  }
}

std::vector<int64_t> NormalizeAxes(std::vector<int64_t> axes, int rank) {
  for (int64_t& axis : axes) axis = NormalizeAxis(axis, rank);
  if (std::set(axes.begin(), axes.end()).size() != axes.size()) {
    throw InputError("axes {} name one axis twice", ToString(axes));
  }
  return axes;
}

Shape DimsOf(Value x, int begin, int end) {
  const Shape shape = x.shape();
  PARTITA_CHECK(0 <= begin && begin <= end && end <= std::ssize(shape));
  return {shape.begin() + begin, shape.begin() + end};
}

Shape Joined(Shape a, const Shape& b) {
  a.insert(a.end(), b.begin(), b.end());
  return a;
}

Shape WithExtent(Shape shape, int axis, int64_t extent) {
  shape[axis] = extent;
  return shape;
}

Value AlongAxis(Value vector, int axis, int rank) {
  return Reshape(vector, WithExtent(Shape(rank, 1), axis, SizeOf(vector)));
}

Value Join(const NodeContext& node, const Values& parts, int axis) {
  const Value widest = std::ranges::max(parts, {}, &Value::rank);
  Values filled;
  int64_t extent = 0;
  for (const Value& part : parts) {
    // PyTorch joins a tensor of shape [0] to any other.
    if (part.shape() == Shape{0}) continue;
    if (part.rank() != widest.rank() ||
        part.shape() != WithExtent(widest.shape(), axis, part.dim(axis))) {
      throw InputError("{} and {} cannot be joined along axis {}", ToString(widest.shape()),
                       ToString(part.shape()), axis);
    }
    extent += part.dim(axis);
    RequireSaneShape({extent});
    if (SizeOf(part) > 0) filled.push_back(part);
  }
  if (filled.size() == 1) return filled[0];
  if (!filled.empty()) return Concat(filled, axis);
  return node.Empty(widest.dtype(), WithExtent(widest.shape(), axis, extent));
}

Values Cut(const NodeContext& node, Value x, int axis, const std::vector<int64_t>& sizes) {
  const auto fits = [&](int64_t size) { return size >= 0 && size <= x.dim(axis); };
  if (!std::ranges::all_of(sizes, fits) ||
      std::accumulate(sizes.begin(), sizes.end(), 0.0) != x.dim(axis)) {
    throw InputError("parts of sizes {} do not make up axis {} of {}", ToString(sizes), axis,
                     ToString(x.shape()));
  }
  std::vector<int64_t> filled_sizes = sizes;
  std::erase(filled_sizes, 0);
  Values filled;
  if (SizeOf(x) > 0) filled = filled_sizes.size() == 1 ? Values{x} : Split(x, axis, filled_sizes);
  Values parts;
  auto next = filled.begin();
  for (const int64_t size : sizes) {
    const Shape shape = WithExtent(x.shape(), axis, size);
    parts.push_back(NumElements(shape) > 0 ? *next++ : node.Empty(x.dtype(), shape));
  }
  return parts;
}

}  // namespace partita::frontend
