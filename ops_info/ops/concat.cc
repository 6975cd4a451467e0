// Concat{axis} and its inverse, Split{axis, sizes}.

#include <algorithm>
#include <iterator>
#include <string>
#include <utility>

#include "ops_info/op_info.h"
#include "ops_info/op_names.h"
#include "ops_info/ops/checks.h"
#include "ops_info/ops/dims.h"
#include "ops_info/ops/functions.h"
#include "ops_info/ops/sample_inputs.h"

namespace partita {
namespace {

// Equal parts, such as a fused Q, K and V, share a factor that may be split.
Signature ConcatSignature(const std::vector<TensorType>& parts, const Shape& joined, int axis) {
  const bool equal = std::ranges::count(parts, parts[0]) == std::ssize(parts);
  Signature signature;
  const Signature::Operand dims =
      equal ? AddDims(signature, parts[0].shape) : AddDims(signature, joined, axis);
  signature.inputs.assign(parts.size(), dims);
  signature.outputs = {dims};
  if (equal) {
    Signature::Dim& dim = signature.outputs[0][axis];
    dim.insert(dim.begin(), signature.Add("parts", parts.size(), FactorKind::kWhole));
    return signature;
  }
  for (size_t i = 0; i < parts.size(); ++i) {
    signature.inputs[i][axis] = {
        signature.Add("part" + std::to_string(i), parts[i].shape[axis], FactorKind::kWhole)};
  }
  return signature;
}

Movement ConcatMovement(const std::vector<TensorType>& parts, const Shape& joined, int axis) {
  const Shape strides = RowMajorStrides(joined);
  Movement movement;
  int64_t start = 0;
  for (int i = 0; i < std::ssize(parts); ++i) {
    const Shape& shape = parts[i].shape;
    movement.parts.push_back(
        {.input = i, .copy = {shape, 0, RowMajorStrides(shape), start * strides[axis], strides}});
    start += shape[axis];
  }
  return movement;
}

// `total` + `size`, where the sum must be an extent.
int64_t AddExtent(int64_t total, int64_t size) {
  ExpectValidShape({size});
  ExpectValidShape({total + size});
  return total + size;
}

class ConcatInfo : public OpInfo {
 public:
  std::string_view Summary() const override { return "Joins its inputs along one axis."; }

  std::vector<TensorType> Infer(const Attributes& attributes,
                                const std::vector<TensorType>& inputs) const override {
    if (inputs.empty()) throw InputError("it needs at least one input");
    const int axis = CheckedAxis(attributes, inputs[0]);
    TensorType joined = inputs[0];
    joined.shape[axis] = 0;
    for (const TensorType& part : inputs) {
      ExpectRank(part, joined.shape.size(), "a part");
      TensorType expected = joined;
      expected.shape[axis] = part.shape[axis];
      ExpectType(part, expected, "a part");
      joined.shape[axis] = AddExtent(joined.shape[axis], part.shape[axis]);
    }
    ExpectValidShape(joined.shape);
    return {joined};
  }

  Signature Factors(const OpTypes& types) const override {
    return ConcatSignature(types.inputs, types.outputs[0].shape, types.attributes.Int("axis"));
  }

  std::vector<Value> Gradient(const Backward& backward) const override {
    const int axis = backward.attributes.Int("axis");
    std::vector<int64_t> sizes;
    for (const Value& part : backward.inputs) sizes.push_back(part.dim(axis));
    return Split(backward.output_gradients[0], axis, sizes);
  }

  Work WorkOf(const OpTypes& types) const override { return {.bytes = OperandBytes(types)}; }

  std::optional<Movement> Moves(const Call& call) const override {
    return ConcatMovement(call.inputs, call.outputs[0].shape, call.attributes.Int("axis"));
  }

  std::vector<Sample> Samples() const override {
    return {{{Floats({3, 5}), Floats({3, 5}), Floats({3, 5})}, {{"axis", 1}}},
            {{Floats({2, 1, 3}), Floats({2, 6, 3})}, {{"axis", 1}}},
            {{Ints({2, 3}), Ints({5, 3})}, {{"axis", 0}}},
            {{Bools({4, 3}), Bools({4, 3})}, {{"axis", 1}}}};
  }
};

class SplitInfo : public OpInfo {
 public:
  std::string_view Summary() const override { return "Cuts its input into parts along one axis."; }

  std::vector<TensorType> Infer(const Attributes& attributes,
                                const std::vector<TensorType>& inputs) const override {
    ExpectCount(inputs, 1);
    const int axis = CheckedAxis(attributes, inputs[0]);
    const std::vector<int64_t>& sizes = attributes.Ints("sizes");
    std::vector<TensorType> parts;
    int64_t total = 0;
    for (const int64_t size : sizes) {
      total = AddExtent(total, size);
      parts.emplace_back(inputs[0]).shape[axis] = size;
    }
    if (parts.empty() || total != inputs[0].shape[axis]) {
      throw InputError("the sizes {} do not add up to axis {} of {}", ToString(sizes), axis,
                       ToString(inputs[0]));
    }
    return parts;
  }

  Signature Factors(const OpTypes& types) const override {
    Signature signature =
        ConcatSignature(types.outputs, types.inputs[0].shape, types.attributes.Int("axis"));
    std::swap(signature.inputs, signature.outputs);
    return signature;
  }

  std::vector<Value> Gradient(const Backward& backward) const override {
    std::vector<Value> parts = backward.output_gradients;
    for (size_t i = 0; i < parts.size(); ++i) {
      const Value& output = backward.outputs[i];
      if (!parts[i]) parts[i] = Full(output.builder(), output.shape(), 0, output.dtype());
    }
    return {Concat(parts, backward.attributes.Int("axis"))};
  }

  Work WorkOf(const OpTypes& types) const override { return {.bytes = OperandBytes(types)}; }

  std::optional<Movement> Moves(const Call& call) const override {
    Movement movement =
        ConcatMovement(call.outputs, call.inputs[0].shape, call.attributes.Int("axis"));
    for (auto& [input, output, copy] : movement.parts) {
      std::swap(input, output);
      copy = Reversed(copy);
    }
    return movement;
  }

  std::vector<Sample> Samples() const override {
    return {{{Floats({3, 15})}, {{"axis", 1}, {"sizes", Shape{5, 5, 5}}}},
            {{Floats({2, 7, 3})}, {{"axis", 1}, {"sizes", Shape{1, 6}}}},
            {{Ints({7, 3})}, {{"axis", 0}, {"sizes", Shape{2, 4, 1}}}},
            {{Bools({4, 6})}, {{"axis", 1}, {"sizes", Shape{3, 3}}}}};
  }

  bool SelectsFromFirstInput() const override { return true; }
};

const bool kConcatRegistered = RegisterOp(ops::kConcat, std::make_unique<ConcatInfo>());
const bool kSplitRegistered = RegisterOp("Split", std::make_unique<SplitInfo>());

}  // namespace

Value Concat(const std::vector<Value>& parts, int axis) {
  if (parts.empty()) throw InputError("Concat needs at least one input");
  axis = NormalizeAxis(axis, parts[0].rank());
  // Kernels take no empty operands.
  std::vector<Value> kept;
  std::ranges::copy_if(parts, std::back_inserter(kept),
                       [&](Value part) { return part.dim(axis) != 0; });
  if (kept.size() == 1) return kept[0];
  return parts[0].builder().Apply("Concat", kept.empty() ? parts : kept, {{"axis", axis}});
}

std::vector<Value> Split(Value x, int axis, const std::vector<int64_t>& sizes) {
  axis = NormalizeAxis(axis, x.rank());
  if (sizes.size() == 1 && sizes[0] == x.dim(axis)) return {x};
  return x.builder().ApplyMany("Split", {x}, {{"axis", axis}, {"sizes", sizes}});
}

}  // namespace partita
