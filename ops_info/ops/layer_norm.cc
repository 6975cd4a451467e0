// LayerNorm(x, scale[, bias]){epsilon, rms} and its gradient, over the last axis.

#include <cmath>
#include <span>

#include "ops_info/op_info.h"
#include "ops_info/op_names.h"
#include "ops_info/ops/checks.h"
#include "ops_info/ops/dims.h"
#include "ops_info/ops/functions.h"
#include "ops_info/ops/sample_inputs.h"

namespace partita {
namespace {

// Returns the type of the scale and the bias.
TensorType CheckOperands(const Attributes& attributes, const TensorType& x,
                         const TensorType& scale) {
  ExpectFloat(x, "the input");
  ExpectRankAtLeast(x, 1, "the input");
  ExpectType(scale, {x.dtype, {x.shape.back()}}, "the scale");
  const double epsilon = attributes.Float("epsilon");
  if (!(epsilon >= 0)) throw InputError("epsilon is {}, but must not be negative", epsilon);
  return scale;
}

struct RowStatistics {
  RowStatistics(std::span<const double> row, const Attributes& attributes) {
    if (!attributes.Flag("rms")) {
      for (const double x : row) mean += x;
      mean /= row.size();
    }
    double squares = 0;
    for (const double x : row) squares += (x - mean) * (x - mean);
    inverse_deviation = 1 / std::sqrt(squares / row.size() + attributes.Float("epsilon"));
  }

  double Normalized(double x) const { return (x - mean) * inverse_deviation; }

  double mean = 0;
  double inverse_deviation = 1;
};

class LayerNormInfo : public OpInfo {
 public:
  std::string_view Summary() const override {
    return "LayerNorm or RMSNorm over the last axis, with a scale and an optional bias.";
  }

  std::vector<TensorType> Infer(const Attributes& attributes,
                                const std::vector<TensorType>& inputs) const override {
    if (inputs.size() != 3) ExpectCount(inputs, 2);
    ExpectType(inputs.back(), CheckOperands(attributes, inputs[0], inputs[1]), "the bias");
    return {inputs[0]};
  }

  Signature Factors(const OpTypes& types) const override {
    return BroadcastSignature(types, /*whole_axis=*/types.inputs[0].shape.size() - 1);
  }

  std::vector<Value> Gradient(const Backward& backward) const override {
    const Value dy = backward.output_gradients[0];
    std::vector<Value> gradients = dy.builder().ApplyMany(
        "LayerNormGrad", {dy, backward.inputs[0], backward.inputs[1]}, backward.attributes);
    gradients.resize(backward.inputs.size());
    return gradients;
  }

  Work WorkOf(const OpTypes& types) const override {
    return {8.0 * NumElements(types.inputs[0].shape), OperandBytes(types)};
  }

  void Evaluate(const Call& call, const std::vector<Array>& inputs,
                const std::vector<Array>& outputs) const override {
    const auto x = inputs[0].values<double>();
    const auto scale = inputs[1].values<double>();
    const auto bias = inputs.back().values<double>();
    const auto y = outputs[0].values<double>();
    const size_t width = scale.size();
    for (size_t row = 0; row < x.size(); row += width) {
      const RowStatistics statistics(x.subspan(row, width), call.attributes);
      for (size_t i = 0; i < width; ++i) {
        y[row + i] = statistics.Normalized(x[row + i]) * scale[i];
        if (inputs.size() == 3) y[row + i] += bias[i];
      }
    }
  }

  std::vector<Sample> Samples() const override {
    return {{{Floats({2, 5, 7}), Floats({7}), Floats({7})}, {{"epsilon", 1e-5}}},
            {{Floats({3, 67}, 8, 12), Floats({67})}, {{"epsilon", 0.1}}},
            {{Floats({5, 24}), Floats({24})}, {{"epsilon", 1e-6}, {"rms", 1}}},
            {{Floats({9}, 0, 2), Floats({9}), Floats({9})}, {{"epsilon", 0.1}, {"rms", 1}}}};
  }
};

class LayerNormGradInfo : public OpInfo {
 public:
  std::string_view Summary() const override {
    return "The gradients of LayerNorm's input, scale and bias.";
  }

  std::vector<TensorType> Infer(const Attributes& attributes,
                                const std::vector<TensorType>& inputs) const override {
    ExpectCount(inputs, 3);
    const TensorType vector = CheckOperands(attributes, inputs[1], inputs[2]);
    ExpectType(inputs[0], inputs[1], "dy");
    return {inputs[1], vector, vector};
  }

  Signature Factors(const OpTypes& types) const override {
    return BroadcastSignature(types, /*whole_axis=*/types.inputs[0].shape.size() - 1);
  }

  Work WorkOf(const OpTypes& types) const override {
    return {16.0 * NumElements(types.inputs[0].shape), OperandBytes(types)};
  }

  void Evaluate(const Call& call, const std::vector<Array>& inputs,
                const std::vector<Array>& outputs) const override {
    const auto dy = inputs[0].values<double>();
    const auto x = inputs[1].values<double>();
    const auto scale = inputs[2].values<double>();
    const auto dx = outputs[0].values<double>();
    const auto dscale = outputs[1].values<double>();
    const auto dbias = outputs[2].values<double>();
    const size_t width = scale.size();
    for (size_t row = 0; row < x.size(); row += width) {
      const RowStatistics statistics(x.subspan(row, width), call.attributes);
      // Normalising removes the gradient's parts along the constant row and along the row itself.
      double along_constant = 0;
      double along_row = 0;
      for (size_t i = 0; i < width; ++i) {
        const double normalized = statistics.Normalized(x[row + i]);
        dscale[i] += dy[row + i] * normalized;
        dbias[i] += dy[row + i];
        along_constant += dy[row + i] * scale[i] / width;
        along_row += dy[row + i] * scale[i] * normalized / width;
      }
      if (call.attributes.Flag("rms")) along_constant = 0;
      for (size_t i = 0; i < width; ++i) {
        const double removed = along_constant + along_row * statistics.Normalized(x[row + i]);
        dx[row + i] = (dy[row + i] * scale[i] - removed) * statistics.inverse_deviation;
      }
    }
  }

  std::vector<Sample> Samples() const override {
    return {{{Floats({2, 5, 7}), Floats({2, 5, 7}), Floats({7})}, {{"epsilon", 1e-5}}},
            {{Floats({3, 67}), Floats({3, 67}, 8, 12), Floats({67})}, {{"epsilon", 0.1}}},
            {{Floats({37, 24}), Floats({37, 24}), Floats({24})}, {{"epsilon", 1e-6}, {"rms", 1}}},
            {{Floats({9}), Floats({9}, 0, 2), Floats({9})}, {{"epsilon", 0.1}, {"rms", 1}}}};
  }
};

const bool kLayerNormRegistered = RegisterOp(ops::kLayerNorm, std::make_unique<LayerNormInfo>());
const bool kLayerNormGradRegistered =
    RegisterOp(ops::kLayerNormGrad, std::make_unique<LayerNormGradInfo>());

}  // namespace

Value LayerNorm(Value x, Value scale, Value bias, double epsilon) {
  std::vector<Value> inputs = {x, scale};
  if (bias) inputs.push_back(bias);
  return x.builder().Apply("LayerNorm", inputs, {{"epsilon", epsilon}});
}

Value RmsNorm(Value x, Value scale, double epsilon) {
  return x.builder().Apply("LayerNorm", {x, scale}, {{"epsilon", epsilon}, {"rms", 1}});
}

}  // namespace partita
