// What follows a parameter's gradient:
// GatherGradInto(total, dy, indices) -> total + GatherGrad(dy, indices),
// FusedSquares(total, x...) -> total, and
// FusedUpdate(settings, totals, {weight, moments..., gradient}...) -> {weight, moments...[,
// copy]}... The last two work in place, on flat vectors. Their gradients share a type, which may be
// 16-bit.

#include "ops_info/fused/parts.h"
#include "ops_info/fused/update_rules.h"
#include "ops_info/op_names.h"
#include "ops_info/ops/checks.h"
#include "ops_info/ops/fused_info.h"
#include "ops_info/ops/optimizer_math.h"
#include "ops_info/ops/sample_inputs.h"

namespace partita {
namespace {

void ExpectTensorCount(int64_t count) {
  if (count < 1 || count > kMostFusedTensors) {
    throw InputError("it takes 1 to {} tensors, not {}", kMostFusedTensors, count);
  }
}

void ExpectGradient(const TensorType& type, DType shared) {
  ExpectNarrowFloat(type, "a gradient");
  ExpectRank(type, 1, "a gradient");
  ExpectDType(type, shared, "a gradient");
}

class GatherGradIntoInfo : public FusedInfo {
 public:
  std::string_view Summary() const override { return "Adds Gather's gradient to a total."; }

  std::vector<TensorType> Infer(const Attributes& attributes,
                                const std::vector<TensorType>& inputs) const override {
    ExpectCount(inputs, 3);
    ExpectNarrowFloat(inputs[1], "dy");
    TensorType table = InfoOf("GatherGrad").Infer(attributes, {inputs[1], inputs[2]})[0];
    if (inputs[0].dtype == DType::kFloat32) table.dtype = DType::kFloat32;
    ExpectType(inputs[0], table, "the total");
    return {table};
  }

  // Were the indices split, every part would count the old total.
  Signature Factors(const OpTypes& types) const override {
    Signature signature =
        InfoOf("GatherGrad")
            .Factors({types.attributes, {types.inputs[1], types.inputs[2]}, types.outputs});
    for (const Signature::Dim& dim : signature.inputs[1]) {
      signature.factors[dim[0]].kind = FactorKind::kWhole;
    }
    signature.inputs.insert(signature.inputs.begin(), signature.outputs[0]);
    return signature;
  }

  // In place, each slice of dy reads and writes one of the total.
  Work WorkOf(const OpTypes& types) const override {
    const TensorType picked{types.outputs[0].dtype, types.inputs[1].shape};
    return {
        static_cast<double>(NumElements(picked.shape)),
        OperandBytes({.inputs = {picked, types.inputs[1], types.inputs[2]}, .outputs = {picked}})};
  }

  std::vector<Sample> Samples() const override {
    std::vector<Sample> samples = InfoOf("GatherGrad").Samples();
    for (auto& [inputs, attributes] : samples) {
      const auto table = InfoOf("GatherGrad").Infer(attributes, {inputs[0].type, inputs[1].type});
      inputs.insert(inputs.begin(), Floats(table[0].shape));
    }
    Sample mixed = samples[0];
    mixed.inputs[1].type.dtype = DType::kBFloat16;
    samples.push_back(mixed);
    return samples;
  }

  bool MayOverwrite(int input) const override { return input == 0; }
};

class FusedSquaresInfo : public FusedInfo {
 public:
  std::string_view Summary() const override { return "AddSquares of several vectors."; }

  std::vector<TensorType> Infer(const Attributes& attributes,
                                const std::vector<TensorType>& inputs) const override {
    ExpectTensorCount(std::ssize(inputs) - 1);
    ExpectType(inputs[0], {DType::kFloat64, {1}}, "the total");
    for (size_t i = 1; i < inputs.size(); ++i) ExpectGradient(inputs[i], inputs[1].dtype);
    return {inputs[0]};
  }

  Work WorkOf(const OpTypes& types) const override {
    const double bytes = OperandBytes(types);
    return {2 * bytes / SizeOf(types.inputs[1].dtype), bytes};
  }

  std::vector<Sample> Samples() const override {
    Sample many{{Doubles({1}, 0, 9)}};
    for (int64_t i = 0; i < kMostFusedTensors; ++i) many.inputs.push_back(Floats({1 + 5 * i}));
    return {{{Doubles({1}, 0, 9), Floats({4099}), Floats({1}), Floats({64})}},
            {{Doubles({1}, 0, 9), Floats({37}, -6e4, 6e4)}},
            many};
  }

  bool MayOverwrite(int input) const override { return input == 0; }
};

class FusedUpdateInfo : public FusedInfo {
 public:
  std::string_view Summary() const override {
    return "The optimizer's step for several parameters, which also writes their 16-bit copies.";
  }

  std::vector<TensorType> Infer(const Attributes& attributes,
                                const std::vector<TensorType>& inputs) const override {
    const std::string& rule = attributes.String("rule");
    if (!IsUpdateRule(rule)) throw InputError("'{}' is no rule", rule);
    const UpdateOperands operands(attributes);
    if (operands.copy && !IsHalf(*operands.copy)) throw InputError("the copies must be 16-bit");
    const int parameters = inputs.size() < 2 ? 0 : operands.Parameters(inputs.size());
    ExpectTensorCount(parameters);
    ExpectCount(inputs, operands.FirstInput(parameters));
    ExpectType(inputs[0], {DType::kFloat64, {kSettingCount}}, "the settings vector");
    ExpectType(inputs[1], {DType::kFloat64, {kTotalCount}}, "the totals vector");
    std::vector<TensorType> outputs;
    for (int p = 0; p < parameters; ++p) {
      const TensorType& gradient = inputs[operands.FirstInput(p) + operands.state];
      ExpectGradient(gradient, inputs.back().dtype);
      for (int i = 0; i < operands.state; ++i) {
        outputs.push_back({DType::kFloat32, gradient.shape});
        ExpectType(inputs[operands.FirstInput(p) + i], outputs.back(), "a weight or a moment");
      }
      if (operands.copy) outputs.push_back({*operands.copy, gradient.shape});
    }
    return outputs;
  }

  Work WorkOf(const OpTypes& types) const override {
    Work work{.bytes = OperandBytes(types)};
    for (const TensorType& output : types.outputs) work.flops += 5.0 * output.shape[0];
    return work;
  }

  std::vector<Sample> Samples() const override {
    constexpr auto kBFloat16 = static_cast<int>(DType::kBFloat16);
    constexpr auto kFloat16 = static_cast<int>(DType::kFloat16);
    return {
        MakeSample({131, 1, 64}, 1, {{"rule", "AdamWUpdate"}, {"decay", 1}}),
        MakeSample({7, 1029}, 4, {{"rule", "AdamWUpdate"}, {"copy_to", kBFloat16}}),
        MakeSample({67}, 4, {{"rule", "SgdUpdate"}, {"has_velocity", 1}, {"copy_to", kFloat16}}),
        MakeSample(Shape(kMostFusedTensors, 9), 0.01, {{"rule", "SgdUpdate"}, {"decay", 1}})};
  }

  Autocast AutocastOf(const Attributes& attributes, int input) const override {
    const int state = UpdateOperands(attributes).state;
    return (input - 2) % (state + 1) == state ? Autocast::kFollow : Autocast::kHigh;
  }

 private:
  // `squares` is about the gradients' squared norm: a large one is clipped.
  static Sample MakeSample(const Shape& sizes, double squares, Attributes attributes) {
    const int moments = UpdateOperands(attributes).state - 1;
    Sample sample{
        {Doubles({kSettingCount}, 0.2, 0.9), Doubles({kTotalCount}, squares / 2, squares)},
        std::move(attributes)};
    for (const int64_t size : sizes) {
      sample.inputs.push_back(Floats({size}));
      sample.inputs.insert(sample.inputs.end(), moments, Floats({size}, 0.1, 1));
      sample.inputs.push_back(Floats({size}));
    }
    return sample;
  }
};

const bool kGatherRegistered =
    RegisterOp(ops::kGatherGradInto, std::make_unique<GatherGradIntoInfo>());
const bool kSquaresRegistered =
    RegisterOp(ops::kFusedSquares, std::make_unique<FusedSquaresInfo>());
const bool kUpdateRegistered = RegisterOp(ops::kFusedUpdate, std::make_unique<FusedUpdateInfo>());

}  // namespace
}  // namespace partita
