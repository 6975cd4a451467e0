// Operators that add into a total, in place.

#include "ops_info/op_info.h"
#include "ops_info/op_names.h"
#include "ops_info/ops/checks.h"
#include "ops_info/ops/dims.h"
#include "ops_info/ops/formula_builder.h"
#include "ops_info/ops/sample_inputs.h"

namespace partita {
namespace {

class AddIntoInfo : public OpInfo {
 public:
  std::string_view Summary() const override {
    return "Adds x to a total of the same or a wider type.";
  }

  std::vector<TensorType> Infer(const Attributes& attributes,
                                const std::vector<TensorType>& inputs) const override {
    ExpectCount(inputs, 2);
    ExpectFloat(inputs[1], "x");
    const DType dtype = inputs[0].dtype == DType::kFloat64 ? DType::kFloat64 : DType::kFloat32;
    ExpectType(inputs[0], {dtype, inputs[1].shape}, "the total");
    return {inputs[0]};
  }

  Signature Factors(const OpTypes& types) const override { return BroadcastSignature(types); }

  void Evaluate(const Call& call, const std::vector<Array>& inputs,
                const std::vector<Array>& outputs) const override {
    const auto total = inputs[0].values<double>();
    const auto x = inputs[1].values<double>();
    const auto sum = outputs[0].values<double>();
    for (size_t i = 0; i < sum.size(); ++i) sum[i] = total[i] + x[i];
  }

  std::vector<Sample> Samples() const override {
    return {{{Floats({5, 67}), Floats({5, 67})}},
            {{Doubles({3}), Floats({3})}},
            {{Doubles({}), Floats({})}}};
  }

  bool MayOverwrite(int input) const override { return input == 0; }
  Autocast AutocastOf(const Attributes& attributes, int input) const override {
    return input == 0 ? Autocast::kHigh : Autocast::kFollow;
  }

  std::optional<Formula> AsFormula(const Call& call) const override {
    FormulaBuilder f(call);
    return f.Yields({f.Apply(ScalarOp::kAdd, {0, 1})});
  }
};

class AddSquaresInfo : public OpInfo {
 public:
  std::string_view Summary() const override {
    return "Adds the sum of a vector's squares to a float64 total.";
  }

  std::vector<TensorType> Infer(const Attributes& attributes,
                                const std::vector<TensorType>& inputs) const override {
    ExpectCount(inputs, 2);
    ExpectType(inputs[0], {DType::kFloat64, {1}}, "the total");
    ExpectFloat(inputs[1], "x");
    ExpectDType(inputs[1], AccumulatorOf(inputs[1].dtype), "x");
    ExpectRank(inputs[1], 1, "x");
    return {inputs[0]};
  }

  // Were x split, every part would count the old total.
  Signature Factors(const OpTypes& types) const override {
    Signature signature;
    signature.inputs = {{{}}, {{signature.Add("n", types.inputs[1].shape[0], FactorKind::kWhole)}}};
    signature.outputs = {signature.inputs[0]};
    return signature;
  }

  Work WorkOf(const OpTypes& types) const override {
    return {.flops = 2.0 * types.inputs[1].shape[0], .bytes = OperandBytes(types)};
  }

  void Evaluate(const Call& call, const std::vector<Array>& inputs,
                const std::vector<Array>& outputs) const override {
    double sum = 0;
    for (const double x : inputs[1].values<double>()) sum += x * x;
    outputs[0].values<double>()[0] = inputs[0].values<double>()[0] + sum;
  }

  std::vector<Sample> Samples() const override {
    return {{{Doubles({1}, 0, 9), Floats({4099})}},
            {{Doubles({1}, 0, 9), Floats({1})}},
            {{Doubles({1}, 0, 9), Floats({37}, -1e30, 1e30)}}};
  }

  bool MayOverwrite(int input) const override { return input == 0; }
  Autocast AutocastOf(const Attributes& attributes, int input) const override {
    return Autocast::kHigh;
  }
};

const bool kAddIntoRegistered = RegisterOp(ops::kAddInto, std::make_unique<AddIntoInfo>());
const bool kAddSquaresRegistered = RegisterOp(ops::kAddSquares, std::make_unique<AddSquaresInfo>());

}  // namespace
}  // namespace partita
