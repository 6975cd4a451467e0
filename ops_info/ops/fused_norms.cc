// AddLayerNorm(x, addend, scale[, bias]) -> (x + addend, its norm),
// AddLayerNormGrad(dy, x, scale, addend) -> (dx + addend, dscale, dbias),
// NormStatistics, as in fused/norm_statistics.h, and
// BatchMoments(x) -> (sum, squared deviation).

#include <utility>

#include "ops_info/op_names.h"
#include "ops_info/ops/checks.h"
#include "ops_info/ops/fused_info.h"
#include "ops_info/ops/sample_inputs.h"

namespace partita {
namespace {

class AddLayerNormInfo : public FusedInfo {
 public:
  std::string_view Summary() const override { return "The sum of two tensors, and its LayerNorm."; }

  std::vector<TensorType> Infer(const Attributes& attributes,
                                const std::vector<TensorType>& inputs) const override {
    if (inputs.size() != 4) ExpectCount(inputs, 3);
    ExpectNarrowFloat(inputs[0], "the input");
    ExpectType(inputs[1], inputs[0], "the addend");
    return {inputs[0],
            InfoOf("LayerNorm").Infer(attributes, {inputs.begin() + 1, inputs.end()})[0]};
  }

  Work WorkOf(const OpTypes& types) const override {
    return {9.0 * NumElements(types.inputs[0].shape), OperandBytes(types)};
  }

  std::vector<Sample> Samples() const override {
    std::vector<Sample> samples = InfoOf("LayerNorm").Samples();
    for (Sample& sample : samples) {
      // Centred, as rounding a sum that is far from zero would show in its norm.
      const Sample::Input x = Floats(sample.inputs[0].type.shape);
      sample.inputs.insert(sample.inputs.erase(sample.inputs.begin()), {x, x});
    }
    return samples;
  }

  bool MayOverwrite(int input) const override { return input < 2; }
};

class AddLayerNormGradInfo : public FusedInfo {
 public:
  std::string_view Summary() const override {
    return "LayerNormGrad, with an addend to the input's gradient.";
  }

  std::vector<TensorType> Infer(const Attributes& attributes,
                                const std::vector<TensorType>& inputs) const override {
    ExpectCount(inputs, 4);
    ExpectNarrowFloat(inputs[0], "dy");
    ExpectType(inputs[3], inputs[0], "the addend");
    return InfoOf("LayerNormGrad").Infer(attributes, {inputs.begin(), inputs.end() - 1});
  }

  Work WorkOf(const OpTypes& types) const override {
    return {17.0 * NumElements(types.inputs[0].shape), OperandBytes(types)};
  }

  std::vector<Sample> Samples() const override {
    std::vector<Sample> samples = InfoOf("LayerNormGrad").Samples();
    for (Sample& sample : samples) sample.inputs.push_back(Floats(sample.inputs[0].type.shape));
    return samples;
  }

  bool MayOverwrite(int input) const override { return input == 3; }
};

class NormStatisticsInfo : public FusedInfo {
 public:
  std::string_view Summary() const override {
    return "What a LayerNorm divides each row by, and the row's mean.";
  }

  std::vector<TensorType> Infer(const Attributes& attributes,
                                const std::vector<TensorType>& inputs) const override {
    if (inputs.size() != 2) ExpectCount(inputs, 1);
    ExpectRankAtLeast(inputs[0], 2, "the input");
    const Shape& shape = inputs[0].shape;
    for (const TensorType& type : inputs)
      ExpectType(type, {DType::kBFloat16, {shape[0], shape[1]}}, "each input");
    std::vector<TensorType> outputs(inputs.begin() + 1, inputs.end());
    outputs.insert(outputs.end(), attributes.Flag("rms") ? 1 : 2, {DType::kFloat32, {shape[0], 1}});
    return outputs;
  }

  Work WorkOf(const OpTypes& types) const override {
    return {4.0 * NumElements(types.inputs[0].shape), OperandBytes(types)};
  }

  std::vector<Sample> Samples() const override {
    const auto halves = [](Shape shape, double low = -1, double high = 1) {
      return Sample::Input{{DType::kBFloat16, std::move(shape)}, low, high};
    };
    return {{{halves({9, 264}), halves({9, 264})}, {{"epsilon", 1e-6}, {"rms", 1}}},
            {{halves({3, 67}, 8, 12)}, {{"epsilon", 0.1}}},
            {{halves({5, 36}), halves({5, 36}, 0, 2)}, {{"epsilon", 1e-5}}},
            {{halves({1, 32}, 0, 2)}, {{"epsilon", 0.1}, {"rms", 1}}}};
  }

  bool MayOverwrite(int input) const override { return true; }
};

class BatchMomentsInfo : public FusedInfo {
 public:
  std::string_view Summary() const override {
    return "Each channel's sum, and its sum of squared distances from its mean.";
  }

  std::vector<TensorType> Infer(const Attributes& attributes,
                                const std::vector<TensorType>& inputs) const override {
    ExpectCount(inputs, 1);
    ExpectNarrowFloat(inputs[0], "the input");
    ExpectRankAtLeast(inputs[0], 2, "the input");
    return std::vector(2, TensorType{DType::kFloat32, {inputs[0].shape.back()}});
  }

  Work WorkOf(const OpTypes& types) const override {
    return {4.0 * NumElements(types.inputs[0].shape), OperandBytes(types)};
  }

  std::vector<Sample> Samples() const override {
    return {{{Floats({7, 19}, -1, 3)}}, {{Floats({3, 4, 5, 8}, 20, 22)}}, {{Floats({1, 3})}}};
  }
};

const bool kForwardRegistered =
    RegisterOp(ops::kAddLayerNorm, std::make_unique<AddLayerNormInfo>());
const bool kBackwardRegistered =
    RegisterOp(ops::kAddLayerNormGrad, std::make_unique<AddLayerNormGradInfo>());
const bool kStatisticsRegistered =
    RegisterOp("NormStatistics", std::make_unique<NormStatisticsInfo>());
const bool kMomentsRegistered =
    RegisterOp(ops::kBatchMoments, std::make_unique<BatchMomentsInfo>());

}  // namespace
}  // namespace partita
