// Slice{axis, start, count, step} takes a part out of a longer axis, and its adjoint
// Unslice{axis, start, extent, step} puts one into an axis of zeros.

#include <utility>

#include "ops_info/op_info.h"
#include "ops_info/op_names.h"
#include "ops_info/ops/checks.h"
#include "ops_info/ops/dims.h"
#include "ops_info/ops/functions.h"
#include "ops_info/ops/sample_inputs.h"

namespace partita {
namespace {

void ExpectInside(const Attributes& attributes, int64_t count, int64_t extent) {
  const int64_t start = attributes.Int("start");
  const int64_t step = attributes.Int("step");
  if (step == 0) throw InputError("the step must not be 0");
  if (count == 0) return;
  const __int128 last = start + static_cast<__int128>(count - 1) * step;
  if (start < 0 || start >= extent || last < 0 || last >= extent) {
    throw InputError("{} elements from {} in steps of {} do not fit an axis of {}", count, start,
                     step, extent);
  }
}

// The longer operand is the input, and the part is the output.
Signature SliceSignature(const Attributes& attributes, const Shape& longer, const Shape& part) {
  const int axis = attributes.Int("axis");
  const int64_t count = part[axis];
  // One of several equal blocks, as Q is of a fused QKV, may be split as its neighbours are.
  const bool is_block = attributes.Int("step") == 1 && count > 1 && longer[axis] % count == 0 &&
                        attributes.Int("start") % count == 0;
  Signature signature;
  signature.inputs = signature.outputs = {AddDims(signature, part, is_block ? -1 : axis)};
  Signature::Dim& dim = signature.inputs[0][axis];
  if (is_block) {
    dim.insert(dim.begin(), signature.Add("parts", longer[axis] / count, FactorKind::kWhole));
  } else {
    dim = {signature.Add("all", longer[axis], FactorKind::kWhole)};
  }
  return signature;
}

// From the longer operand to the part. `start` is local.
StridedCopy SliceCopy(const Attributes& attributes, int64_t start, const Shape& longer,
                      const Shape& part) {
  const int axis = attributes.Int("axis");
  StridedCopy copy{.extents = part,
                   .source_strides = RowMajorStrides(longer),
                   .target_strides = RowMajorStrides(part)};
  if (part[axis] > 0) copy.source_offset = start * copy.source_strides[axis];
  if (part[axis] > 1) copy.source_strides[axis] *= attributes.Int("step");
  return copy;
}

// Where a part of `count` elements starts on a rank that holds `local_count` of each block.
int64_t LocalStart(const Attributes& attributes, int64_t count, int64_t local_count) {
  const int64_t start = attributes.Int("start");
  return local_count == count ? start : start / count * local_count;
}

class SliceInfo : public OpInfo {
 public:
  std::string_view Summary() const override {
    return "Takes evenly spaced elements along one axis.";
  }

  std::vector<TensorType> Infer(const Attributes& attributes,
                                const std::vector<TensorType>& inputs) const override {
    ExpectCount(inputs, 1);
    const int axis = CheckedAxis(attributes, inputs[0]);
    TensorType part = inputs[0];
    part.shape[axis] = attributes.Int("count");
    ExpectValidShape(part.shape);
    ExpectInside(attributes, part.shape[axis], inputs[0].shape[axis]);
    return {part};
  }

  Signature Factors(const OpTypes& types) const override {
    return SliceSignature(types.attributes, types.inputs[0].shape, types.outputs[0].shape);
  }

  std::vector<Value> Gradient(const Backward& backward) const override {
    const Attributes& attributes = backward.attributes;
    const int axis = attributes.Int("axis");
    return {Unslice(backward.output_gradients[0], axis, attributes.Int("start"),
                    backward.inputs[0].dim(axis), attributes.Int("step"))};
  }

  Work WorkOf(const OpTypes& types) const override {
    const TensorType& part = types.outputs[0];
    return {.bytes = 2.0 * NumElements(part.shape) * SizeOf(part.dtype)};
  }

  std::optional<Movement> Moves(const Call& call) const override {
    const Attributes& attributes = call.attributes;
    const Shape& part = call.outputs[0].shape;
    const int64_t start =
        LocalStart(attributes, attributes.Int("count"), part[attributes.Int("axis")]);
    return Movement{.parts = {{.copy = SliceCopy(attributes, start, call.inputs[0].shape, part)}}};
  }

  std::vector<Sample> Samples() const override {
    return {{{Floats({3, 9, 4})}, {{"axis", 1}, {"start", 1}, {"count", 4}, {"step", 2}}},
            {{Floats({2, 15})}, {{"axis", 1}, {"start", 10}, {"count", 5}, {"step", 1}}},
            {{Floats({8})}, {{"axis", 0}, {"start", 7}, {"count", 8}, {"step", -1}}},
            {{Ints({8, 3})}, {{"axis", 0}, {"start", 2}, {"count", 6}, {"step", 1}}},
            {{Bools({3, 8})}, {{"axis", 1}, {"start", 6}, {"count", 3}, {"step", -3}}}};
  }

  bool SelectsFromFirstInput() const override { return true; }
};

class UnsliceInfo : public OpInfo {
 public:
  std::string_view Summary() const override {
    return "Spreads its input over a longer axis of zeros: Slice's gradient, and padding.";
  }

  std::vector<TensorType> Infer(const Attributes& attributes,
                                const std::vector<TensorType>& inputs) const override {
    ExpectCount(inputs, 1);
    const int axis = CheckedAxis(attributes, inputs[0]);
    TensorType longer = inputs[0];
    longer.shape[axis] = attributes.Int("extent");
    ExpectValidShape(longer.shape);
    ExpectInside(attributes, inputs[0].shape[axis], longer.shape[axis]);
    return {longer};
  }

  Signature Factors(const OpTypes& types) const override {
    Signature signature =
        SliceSignature(types.attributes, types.outputs[0].shape, types.inputs[0].shape);
    std::swap(signature.inputs, signature.outputs);
    return signature;
  }

  std::vector<Value> Gradient(const Backward& backward) const override {
    const Attributes& attributes = backward.attributes;
    const int axis = attributes.Int("axis");
    return {Slice(backward.output_gradients[0], axis, attributes.Int("start"),
                  backward.inputs[0].dim(axis), attributes.Int("step"))};
  }

  Work WorkOf(const OpTypes& types) const override { return {.bytes = OperandBytes(types)}; }

  std::optional<Movement> Moves(const Call& call) const override {
    const int axis = call.attributes.Int("axis");
    const Shape& part = call.inputs[0].shape;
    const int64_t start =
        LocalStart(call.attributes, call.input_shards[0].GlobalShape()[axis], part[axis]);
    StridedCopy copy = Reversed(SliceCopy(call.attributes, start, call.outputs[0].shape, part));
    // A copy may read backwards, but never writes so.
    if (copy.target_strides[axis] < 0) {
      copy.source_offset += (part[axis] - 1) * copy.source_strides[axis];
      copy.target_offset += (part[axis] - 1) * copy.target_strides[axis];
      copy.source_strides[axis] *= -1;
      copy.target_strides[axis] *= -1;
    }
    return Movement{.zero_first = part != call.outputs[0].shape, .parts = {{.copy = copy}}};
  }

  std::vector<Sample> Samples() const override {
    return {{{Floats({3, 4, 4})}, {{"axis", 1}, {"start", 1}, {"extent", 9}, {"step", 2}}},
            {{Floats({2, 5})}, {{"axis", 1}, {"start", 5}, {"extent", 15}, {"step", 1}}},
            {{Floats({8})}, {{"axis", 0}, {"start", 7}, {"extent", 8}, {"step", -1}}},
            {{Ints({6, 3})}, {{"axis", 0}, {"start", 2}, {"extent", 9}, {"step", 1}}},
            {{Bools({3, 3})}, {{"axis", 1}, {"start", 6}, {"extent", 8}, {"step", -3}}}};
  }
};

const bool kSliceRegistered = RegisterOp(ops::kSlice, std::make_unique<SliceInfo>());
const bool kUnsliceRegistered = RegisterOp("Unslice", std::make_unique<UnsliceInfo>());

}  // namespace

Value Slice(Value x, int axis, int64_t start, int64_t count, int64_t step) {
  axis = NormalizeAxis(axis, x.rank());
  if (start == 0 && count == x.dim(axis) && step == 1) return x;
  return x.builder().Apply("Slice", {x},
                           {{"axis", axis}, {"start", start}, {"count", count}, {"step", step}});
}

Value Unslice(Value x, int axis, int64_t start, int64_t extent, int64_t step) {
  axis = NormalizeAxis(axis, x.rank());
  if (start == 0 && extent == x.dim(axis) && step == 1) return x;
  return x.builder().Apply("Unslice", {x},
                           {{"axis", axis}, {"start", start}, {"extent", extent}, {"step", step}});
}

}  // namespace partita
