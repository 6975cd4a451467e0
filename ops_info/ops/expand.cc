#include "ops_info/op_info.h"
#include "ops_info/ops/checks.h"
#include "ops_info/ops/dims.h"
#include "ops_info/ops/functions.h"
#include "ops_info/ops/sample_inputs.h"

namespace partita {
namespace {

class ExpandInfo : public OpInfo {
 public:
  std::string_view Summary() const override { return "Broadcasts to a larger shape."; }

  std::vector<TensorType> Infer(const Attributes& attributes,
                                const std::vector<TensorType>& inputs) const override {
    ExpectCount(inputs, 1);
    const Shape& shape = attributes.Ints("shape");
    ExpectValidShape(shape);
    ExpectBroadcastsTo(inputs[0], shape, "the input");
    return {{inputs[0].dtype, shape}};
  }

  Signature Factors(const OpTypes& types) const override { return BroadcastSignature(types); }

  std::vector<Value> Gradient(const Backward& backward) const override {
    return {SumToShape(backward.output_gradients[0], backward.inputs[0].shape())};
  }

  Work WorkOf(const OpTypes& types) const override { return {.bytes = OperandBytes(types)}; }

  std::optional<Movement> Moves(const Call& call) const override {
    const Shape& shape = call.outputs[0].shape;
    const StridedCopy copy{.extents = shape,
                           .source_strides = BroadcastStrides(call.inputs[0].shape, shape),
                           .target_strides = RowMajorStrides(shape)};
    return Movement{.parts = {{.copy = copy}}};
  }

  std::vector<Sample> Samples() const override {
    return {{{Floats({3, 1, 5})}, {{"shape", Shape{2, 3, 4, 5}}}},
            {{Floats({5, 1})}, {{"shape", Shape{5, 19}}}},
            {{Floats({})}, {{"shape", Shape{3, 7}}}},
            {{Ints({1, 6})}, {{"shape", Shape{4, 6}}}},
            {{Bools({2, 1, 3})}, {{"shape", Shape{2, 5, 3}}}}};
  }

  bool SelectsFromFirstInput() const override { return true; }
};

const bool kRegistered = RegisterOp("Expand", std::make_unique<ExpandInfo>());

}  // namespace

Value Expand(Value x, Shape shape) {
  if (shape == x.shape()) return x;
  return x.builder().Apply("Expand", {x}, {{"shape", std::move(shape)}});
}

Value Full(GraphBuilder& builder, Shape shape, double value, DType dtype) {
  return Expand(builder.Scalar(value, dtype), std::move(shape));
}

}  // namespace partita
