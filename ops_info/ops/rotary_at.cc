// RotaryAt(x, positions, frequencies) is Rotary with the angles worked out on the spot. So it needs
// no table that grows with the sequence, and each token may have any position. x is [batch,
// sequence, heads, width], the positions are [batch or 1, sequence], and the frequencies [width /
// 2].

#include <cmath>

#include "ops_info/op_info.h"
#include "ops_info/ops/checks.h"
#include "ops_info/ops/dims.h"
#include "ops_info/ops/sample_inputs.h"

namespace partita {
namespace {

class RotaryAtInfo : public OpInfo {
 public:
  std::string_view Summary() const override {
    return "Rotary position embedding, or its adjoint, from each token's position and each pair's "
           "frequency.";
  }

  std::vector<TensorType> Infer(const Attributes& attributes,
                                const std::vector<TensorType>& inputs) const override {
    ExpectCount(inputs, 3);
    const TensorType& x = inputs[0];
    ExpectFloat(x, "the input");
    ExpectRank(x, 4, "the input");
    if (x.shape[3] % 2 != 0) throw InputError("the last axis of {} must be even", ToString(x));
    ExpectRank(inputs[1], 2, "the positions");
    const int64_t rows = inputs[1].shape[0] == 1 ? 1 : x.shape[0];
    ExpectType(inputs[1], {DType::kInt64, {rows, x.shape[1]}}, "the positions");
    ExpectType(inputs[2], {AccumulatorOf(x.dtype), {x.shape[3] / 2}}, "the frequencies");
    return {x};
  }

  Signature Factors(const OpTypes& types) const override {
    const Shape& x = types.inputs[0].shape;
    Signature signature;
    const Signature::Operand dims = AddDims(signature, x, /*whole_axis=*/3);
    signature.inputs = {dims,
                        BroadcastDims(types.inputs[1].shape, {x[0], x[1]}, {dims[0], dims[1]}),
                        AddWholeDims(signature, types.inputs[2].shape, "pair")};
    signature.outputs = {dims};
    return signature;
  }

  std::vector<Value> Gradient(const Backward& backward) const override {
    const Value dy = backward.output_gradients[0];
    Attributes reverse = backward.attributes;
    reverse.Set("adjoint", !reverse.Flag("adjoint"));
    return {dy.builder().Apply("RotaryAt", {dy, backward.inputs[1], backward.inputs[2]}, reverse),
            {},
            {}};
  }

  Work WorkOf(const OpTypes& types) const override {
    return {3.0 * NumElements(types.inputs[0].shape), OperandBytes(types)};
  }

  void Evaluate(const Call& call, const std::vector<Array>& inputs,
                const std::vector<Array>& outputs) const override {
    const auto positions = inputs[1].values<int64_t>();
    const auto frequencies = inputs[2].values<double>();
    const double amplitude = call.attributes.Float("amplitude");
    const int64_t pairs = inputs[2].size();
    const Shape shape = {inputs[1].shape()[0], inputs[1].shape()[1], 1, 2 * pairs};
    const Array cosines(DType::kFloat64, shape);
    const Array sines(DType::kFloat64, shape);
    for (int64_t i = 0; i < cosines.size(); ++i) {
      // Rounded as transformers rounds it, which shows at distant positions.
      const double angle = static_cast<float>(positions[i / (2 * pairs)]) *
                           static_cast<float>(frequencies[i % pairs]);
      cosines.values<double>()[i] = amplitude * std::cos(angle);
      sines.values<double>()[i] = amplitude * std::sin(angle);
    }
    InfoOf("Rotary").Evaluate(call, {inputs[0], cosines, sines}, outputs);
  }

  std::vector<Sample> Samples() const override {
    std::vector<Sample> samples;
    for (const int adjoint : {0, 1}) {
      const Attributes attributes = {{"adjoint", adjoint}, {"amplitude", 1.25}};
      samples.push_back(
          {{Floats({2, 5, 3, 6}), Ints({2, 5}, 0, 40), Floats({3}, 0, 1)}, attributes});
      samples.push_back(
          {{Floats({2, 3, 9, 16}), Ints({1, 3}, 0, 1e6), Floats({8}, 0, 1)}, attributes});
    }
    return samples;
  }

  bool Differentiable(int input) const override { return input == 0; }
  Autocast AutocastOf(const Attributes& attributes, int input) const override {
    return input == 2 ? Autocast::kHigh : Autocast::kFollow;
  }
  std::optional<std::string_view> SpeedClass(const OpTypes& types) const override {
    return "Rotary";
  }
};

const bool kRegistered = RegisterOp("RotaryAt", std::make_unique<RotaryAtInfo>());

}  // namespace

}  // namespace partita
