#include <algorithm>
#include <array>

#include "ops_info/op_info.h"
#include "ops_info/op_names.h"
#include "ops_info/ops/checks.h"
#include "ops_info/ops/dims.h"
#include "ops_info/ops/formula_builder.h"
#include "ops_info/ops/functions.h"
#include "ops_info/ops/sample_inputs.h"

namespace partita {
namespace {

constexpr std::array kGraphTypes = {DType::kFloat32,  DType::kFloat64, DType::kFloat16,
                                    DType::kBFloat16, DType::kInt64,   DType::kBool};

class CastInfo : public OpInfo {
 public:
  std::string_view Summary() const override { return "Converts to another type."; }

  std::vector<TensorType> Infer(const Attributes& attributes,
                                const std::vector<TensorType>& inputs) const override {
    ExpectCount(inputs, 1);
    const int64_t to = attributes.Int("to");
    for (const DType dtype : kGraphTypes) {
      if (to == static_cast<int64_t>(dtype)) return {{dtype, inputs[0].shape}};
    }
    throw InputError("a graph holds only the float types, int64 and bool, not type {}", to);
  }

  Signature Factors(const OpTypes& types) const override { return BroadcastSignature(types); }

  std::vector<Value> Gradient(const Backward& backward) const override {
    return {Cast(backward.output_gradients[0], backward.inputs[0].dtype())};
  }

  void Evaluate(const Call& call, const std::vector<Array>& inputs,
                const std::vector<Array>& outputs) const override {
    // By way of the true type: 0.5 is true as a bool, but 0 as an integer.
    const Array y = inputs[0].CastTo(call.outputs[0].dtype);
    ConvertElements(y.data(), y.dtype(), outputs[0].data(), outputs[0].dtype(), y.size());
  }

  std::vector<Sample> Samples() const override {
    std::vector<Sample> samples;
    for (const Sample::Input& input :
         {Floats({3, 23}, -4, 4), Doubles({19}, -4, 4), Ints({2, 9}, -2, 2), Bools({17})}) {
      for (const DType to : kGraphTypes) {
        if (to != input.type.dtype) samples.push_back({{input}, {{"to", static_cast<int>(to)}}});
      }
    }
    return samples;
  }

  bool MayOverwrite(int input) const override { return true; }

  std::optional<Formula> AsFormula(const Call& call) const override {
    FormulaBuilder f(call);
    if (call.outputs[0].dtype != DType::kBool)
      return f.Yields({f.Add({FormulaBuilder::Kind::kCopy, {0}})});
    return f.Yields({f.Apply(ScalarOp::kNot, {f.Apply(ScalarOp::kNot, {0})})});
  }
};

const bool kRegistered = RegisterOp(ops::kCast, std::make_unique<CastInfo>());

}  // namespace

Value Cast(Value x, DType dtype) {
  if (x.dtype() == dtype) return x;
  return x.builder().Apply("Cast", {x}, {{"to", static_cast<int>(dtype)}});
}

}  // namespace partita
