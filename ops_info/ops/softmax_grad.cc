#include "ops_info/op_info.h"
#include "ops_info/ops/checks.h"
#include "ops_info/ops/dims.h"
#include "ops_info/ops/loops.h"
#include "ops_info/ops/sample_inputs.h"

namespace partita {
namespace {

class SoftmaxGradInfo : public OpInfo {
 public:
  std::string_view Summary() const override {
    return "Softmax's gradient, from dy and its output.";
  }

  std::vector<TensorType> Infer(const Attributes& attributes,
                                const std::vector<TensorType>& inputs) const override {
    ExpectCount(inputs, 2);
    ExpectFloat(inputs[1], "y");
    ExpectType(inputs[0], inputs[1], "dy");
    CheckedAxis(attributes, inputs[1]);
    return {inputs[1]};
  }

  Signature Factors(const OpTypes& types) const override {
    return BroadcastSignature(types, /*whole_axis=*/types.attributes.Int("axis"));
  }

  Work WorkOf(const OpTypes& types) const override {
    return {.flops = 4.0 * NumElements(types.inputs[0].shape), .bytes = OperandBytes(types)};
  }

  void Evaluate(const Call& call, const std::vector<Array>& inputs,
                const std::vector<Array>& outputs) const override {
    const AroundAxis axis(inputs[0].shape(), call.attributes.Int("axis"));
    const auto dy = inputs[0].values<double>();
    const auto y = inputs[1].values<double>();
    const auto dx = outputs[0].values<double>();
    for (int64_t line = 0; line < axis.lines(); ++line) {
      const auto at = [&](int64_t i) { return axis.Offset(line, i); };
      double dot = 0;
      for (int64_t i = 0; i < axis.extent; ++i) dot += dy[at(i)] * y[at(i)];
      for (int64_t i = 0; i < axis.extent; ++i) dx[at(i)] = y[at(i)] * (dy[at(i)] - dot);
    }
  }

  std::vector<Sample> Samples() const override {
    return {{{Floats({3, 5, 4}), Floats({3, 5, 4}, 0, 1)}, {{"axis", 1}}},
            {{Floats({5, 67}), Floats({5, 67}, 0, 0.1)}, {{"axis", 1}}},
            {{Floats({6, 1, 3}), Floats({6, 1, 3}, 0, 1)}, {{"axis", 0}}}};
  }
};

const bool kRegistered = RegisterOp("SoftmaxGrad", std::make_unique<SoftmaxGradInfo>());

}  // namespace
}  // namespace partita
