#include <cmath>

#include "ops_info/op_info.h"
#include "ops_info/ops/checks.h"
#include "ops_info/ops/dims.h"
#include "ops_info/ops/functions.h"
#include "ops_info/ops/loops.h"
#include "ops_info/ops/sample_inputs.h"

namespace partita {
namespace {

class SoftmaxInfo : public OpInfo {
 public:
  std::string_view Summary() const override { return "exp(x) over its sum along one axis."; }

  std::vector<TensorType> Infer(const Attributes& attributes,
                                const std::vector<TensorType>& inputs) const override {
    ExpectCount(inputs, 1);
    ExpectFloat(inputs[0], "the input");
    CheckedAxis(attributes, inputs[0]);
    return inputs;
  }

  Signature Factors(const OpTypes& types) const override {
    return BroadcastSignature(types, /*whole_axis=*/types.attributes.Int("axis"));
  }

  std::vector<Value> Gradient(const Backward& backward) const override {
    const Value dy = backward.output_gradients[0];
    return {dy.builder().Apply("SoftmaxGrad", {dy, backward.outputs[0]}, backward.attributes)};
  }

  Work WorkOf(const OpTypes& types) const override {
    return {.flops = 5.0 * NumElements(types.inputs[0].shape), .bytes = OperandBytes(types)};
  }

  void Evaluate(const Call& call, const std::vector<Array>& inputs,
                const std::vector<Array>& outputs) const override {
    const AroundAxis axis(inputs[0].shape(), call.attributes.Int("axis"));
    const auto x = inputs[0].values<double>();
    const auto y = outputs[0].values<double>();
    for (int64_t line = 0; line < axis.lines(); ++line) {
      const auto at = [&](int64_t i) { return axis.Offset(line, i); };
      double largest = -INFINITY;
      double sum = 0;
      for (int64_t i = 0; i < axis.extent; ++i) largest = std::fmax(largest, x[at(i)]);
      for (int64_t i = 0; i < axis.extent; ++i) sum += y[at(i)] = std::exp(x[at(i)] - largest);
      for (int64_t i = 0; i < axis.extent; ++i) y[at(i)] /= sum;
    }
  }

  std::vector<Sample> Samples() const override {
    return {{{Floats({3, 5, 4}, -4, 4)}, {{"axis", 1}}},
            {{Floats({5, 67}, 95, 105)}, {{"axis", 1}}},
            {{Floats({6, 1, 3})}, {{"axis", 0}}}};
  }
};

const bool kRegistered = RegisterOp("Softmax", std::make_unique<SoftmaxInfo>());

}  // namespace

Value Softmax(Value x, int axis) {
  return x.builder().Apply("Softmax", {x}, {{"axis", NormalizeAxis(axis, x.rank())}});
}

}  // namespace partita
