#include "ops_info/op_info.h"
#include "ops_info/ops/checks.h"
#include "ops_info/ops/dims.h"
#include "ops_info/ops/functions.h"
#include "ops_info/ops/loops.h"
#include "ops_info/ops/sample_inputs.h"

namespace partita {
namespace {

Value RotateHalf(Value x) {
  const int64_t half = x.dim(-1) / 2;
  const std::vector<Value> halves = Split(x, -1, {half, half});
  return Concat({-halves[1], halves[0]}, -1);
}

class RotaryInfo : public OpInfo {
 public:
  std::string_view Summary() const override {
    return "Rotary position embedding, or its adjoint, on the halves of the last axis.";
  }

  std::vector<TensorType> Infer(const Attributes& attributes,
                                const std::vector<TensorType>& inputs) const override {
    ExpectCount(inputs, 3);
    const TensorType& x = inputs[0];
    ExpectFloat(x, "the input");
    ExpectRankAtLeast(x, 1, "the input");
    if (x.shape.back() % 2 != 0) throw InputError("the last axis of {} must be even", ToString(x));
    for (const TensorType& table : {inputs[1], inputs[2]}) {
      ExpectRank(table, x.shape.size(), "a table");
      ExpectBroadcastsTo(table, x.shape, "a table");
      TensorType expected{x.dtype, table.shape};
      expected.shape.back() = x.shape.back();
      ExpectType(table, expected, "a table");
    }
    return {x};
  }

  Signature Factors(const OpTypes& types) const override {
    return BroadcastSignature(types, /*whole_axis=*/types.inputs[0].shape.size() - 1);
  }

  std::vector<Value> Gradient(const Backward& backward) const override {
    const Value x = backward.inputs[0];
    const Value cosine = backward.inputs[1];
    const Value sine = backward.inputs[2];
    const Value dy = backward.output_gradients[0];
    const bool adjoint = backward.attributes.Flag("adjoint");
    std::vector<Value> gradients(3);
    if (backward.wanted[0]) {
      gradients[0] = x.builder().Apply("Rotary", {dy, cosine, sine}, {{"adjoint", !adjoint}});
    }
    if (backward.wanted[1]) gradients[1] = SumToShape(dy * x, cosine.shape());
    if (backward.wanted[2]) {
      gradients[2] = SumToShape(adjoint ? RotateHalf(dy) * x : dy * RotateHalf(x), sine.shape());
    }
    return gradients;
  }

  Work WorkOf(const OpTypes& types) const override {
    return {3.0 * NumElements(types.inputs[0].shape), OperandBytes(types)};
  }

  void Evaluate(const Call& call, const std::vector<Array>& inputs,
                const std::vector<Array>& outputs) const override {
    const auto x = inputs[0].values<double>();
    const auto cosine = inputs[1].values<double>();
    const auto sine = inputs[2].values<double>();
    const auto y = outputs[0].values<double>();
    const bool adjoint = call.attributes.Flag("adjoint");
    const int64_t half = inputs[0].shape().back() / 2;
    const auto rotate = [&](int64_t i, const auto& at) {
      const bool in_first_half = i / half % 2 == 0;
      const int64_t to_partner = in_first_half ? half : -half;
      const double rotated = in_first_half ? -x[i + to_partner] : x[i + to_partner];
      y[i] = x[i] * cosine[at[0]] + rotated * (adjoint ? -sine[at[1] + to_partner] : sine[at[1]]);
    };
    ForEachBroadcast(inputs[0].shape(), rotate, inputs[1], inputs[2]);
  }

  std::vector<Sample> Samples() const override {
    std::vector<Sample> samples;
    for (const int adjoint : {0, 1}) {
      const Attributes attributes = {{"adjoint", adjoint}};
      samples.push_back(
          {{Floats({2, 5, 3, 6}), Floats({1, 5, 1, 6}), Floats({1, 5, 1, 6})}, attributes});
      samples.push_back(
          {{Floats({2, 2, 3, 16}), Floats({2, 1, 3, 16}), Floats({2, 1, 3, 16})}, attributes});
      samples.push_back({{Floats({3, 2}), Floats({3, 2}), Floats({1, 2})}, attributes});
    }
    return samples;
  }
};

const bool kRegistered = RegisterOp("Rotary", std::make_unique<RotaryInfo>());

}  // namespace

Value Rotary(Value x, Value cosine, Value sine) {
  return x.builder().Apply("Rotary", {x, cosine, sine});
}

}  // namespace partita
