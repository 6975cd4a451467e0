#include "ops_info/op_info.h"
#include "ops_info/ops/checks.h"
#include "ops_info/ops/dims.h"
#include "ops_info/ops/functions.h"
#include "ops_info/ops/loops.h"
#include "ops_info/ops/sample_inputs.h"
#include "ops_info/ops/scalar_functions.h"

namespace partita {
namespace {

class CumSumInfo : public OpInfo {
 public:
  std::string_view Summary() const override { return "Running sums along one axis."; }

  std::vector<TensorType> Infer(const Attributes& attributes,
                                const std::vector<TensorType>& inputs) const override {
    ExpectCount(inputs, 1);
    ExpectNumber(inputs[0], "the input");
    CheckedAxis(attributes, inputs[0]);
    return inputs;
  }

  Signature Factors(const OpTypes& types) const override {
    return BroadcastSignature(types, types.attributes.Int("axis"));
  }

  std::vector<Value> Gradient(const Backward& backward) const override {
    const Attributes& attributes = backward.attributes;
    return {CumSum(backward.output_gradients[0], attributes.Int("axis"),
                   attributes.Flag("exclusive"), !attributes.Flag("reverse"))};
  }

  void Evaluate(const Call& call, const std::vector<Array>& inputs,
                const std::vector<Array>& outputs) const override {
    const AroundAxis axis(inputs[0].shape(), call.attributes.Int("axis"));
    const bool exclusive = call.attributes.Flag("exclusive");
    const bool reverse = call.attributes.Flag("reverse");
    VisitWide(inputs[0], [&]<typename T>(T) {
      const auto x = inputs[0].values<T>();
      const auto y = outputs[0].values<T>();
      for (int64_t line = 0; line < axis.lines(); ++line) {
        T sum = 0;
        for (int64_t i = 0; i < axis.extent; ++i) {
          const int64_t at = axis.Offset(line, reverse ? axis.extent - 1 - i : i);
          const T next = scalar::Add(sum, x[at]);
          y[at] = exclusive ? sum : next;
          sum = next;
        }
      }
    });
  }

  std::vector<Sample> Samples() const override {
    return {{{Floats({3, 5, 4})}, {{"axis", 1}}},
            {{Floats({3, 37})}, {{"axis", 1}, {"exclusive", 1}}},
            {{Floats({6, 5})}, {{"axis", 0}, {"reverse", 1}}},
            {{Ints({4, 7})}, {{"axis", 1}, {"exclusive", 1}, {"reverse", 1}}}};
  }

  Autocast AutocastOf(const Attributes& attributes, int input) const override {
    return Autocast::kHigh;
  }
};

const bool kRegistered = RegisterOp("CumSum", std::make_unique<CumSumInfo>());

}  // namespace

Value CumSum(Value x, int axis, bool exclusive, bool reverse) {
  return x.builder().Apply(
      "CumSum", {x},
      {{"axis", NormalizeAxis(axis, x.rank())}, {"exclusive", exclusive}, {"reverse", reverse}});
}

}  // namespace partita
