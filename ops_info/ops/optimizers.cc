#include <algorithm>

#include "ops_info/op_info.h"
#include "ops_info/ops/checks.h"
#include "ops_info/ops/optimizer_math.h"
#include "ops_info/ops/sample_inputs.h"

namespace partita {
namespace {

// Inputs: the weight, its state, the gradient, settings, totals. Outputs: the weight and its state.
class UpdateInfo : public OpInfo {
 public:
  std::vector<TensorType> Infer(const Attributes& attributes,
                                const std::vector<TensorType>& inputs) const override {
    const size_t updated = 1 + StateCount(attributes);
    ExpectCount(inputs, updated + 3);
    const TensorType& weight = inputs[0];
    ExpectFloat(weight, "the weight");
    ExpectDType(weight, AccumulatorOf(weight.dtype), "the weight");
    ExpectRank(weight, 1, "the weight");
    for (size_t i = 1; i < updated; ++i) ExpectType(inputs[i], weight, "the state");
    ExpectType(inputs[updated], weight, "the gradient");
    ExpectType(inputs[updated + 1], {DType::kFloat64, {kSettingCount}}, "the settings vector");
    ExpectType(inputs[updated + 2], {DType::kFloat64, {kTotalCount}}, "the totals vector");
    return std::vector(updated, weight);
  }

  Signature Factors(const OpTypes& types) const override {
    Signature signature;
    const Signature::Operand flat = {{signature.Add("n", types.inputs[0].shape[0])}};
    signature.outputs.assign(types.outputs.size(), flat);
    signature.inputs.assign(types.outputs.size() + 1, flat);
    signature.inputs.push_back({{signature.Add("settings", kSettingCount, FactorKind::kWhole)}});
    signature.inputs.push_back({{signature.Add("totals", kTotalCount, FactorKind::kWhole)}});
    return signature;
  }

  Work WorkOf(const OpTypes& types) const override {
    return {.flops = 5.0 * types.outputs.size() * types.inputs[0].shape[0],
            .bytes = OperandBytes(types)};
  }

  bool MayOverwrite(int input) const override { return input == 0; }
  Autocast AutocastOf(const Attributes& attributes, int input) const override {
    return Autocast::kHigh;
  }

 protected:
  virtual int StateCount(const Attributes& attributes) const = 0;

  // Copies the old values to the outputs, and calls update(step, i, gradient) on each element.
  template <typename Step, typename Update>
  static void Run(const Call& call, const std::vector<Array>& inputs,
                  const std::vector<Array>& outputs, const Update& update) {
    const size_t updated = outputs.size();
    for (size_t i = 0; i < updated; ++i) {
      std::copy_n(inputs[i].data(), inputs[i].bytes(), outputs[i].data());
    }
    const Step step(inputs[updated + 1].values<double>().data(),
                    inputs[updated + 2].values<double>().data(), call.attributes.Flag("decay"));
    if (!step.applies) return;
    const auto gradient = inputs[updated].values<double>();
    for (size_t i = 0; i < gradient.size(); ++i) update(step, i, gradient[i]);
  }

  // `squares` is about the gradients' squared norm: a large one is clipped.
  static Sample MakeSample(int64_t size, int states, double squares, Attributes attributes) {
    Sample sample{{Floats({size})}, std::move(attributes)};
    sample.inputs.insert(sample.inputs.end(), states, Floats({size}, 0.1, 1));
    sample.inputs.push_back(Floats({size}));
    sample.inputs.push_back(Doubles({kSettingCount}, 0.2, 0.9));
    sample.inputs.push_back(Doubles({kTotalCount}, squares / 2, squares));
    return sample;
  }
};

class SgdUpdateInfo : public UpdateInfo {
 public:
  std::string_view Summary() const override {
    return "One step of SGD, with clipping, momentum and weight decay.";
  }

  void Evaluate(const Call& call, const std::vector<Array>& inputs,
                const std::vector<Array>& outputs) const override {
    const auto weight = outputs.front().values<double>();
    const auto velocity = outputs.back().values<double>();
    Run<SgdStep<double>>(call, inputs, outputs, [&](const auto& step, size_t i, double gradient) {
      if (outputs.size() == 2) {
        step.Update(weight[i], velocity[i], gradient);
      } else {
        step.Update(weight[i], gradient);
      }
    });
  }

  std::vector<Sample> Samples() const override {
    return {MakeSample(131, 1, 1, {{"decay", 1}, {"has_velocity", 1}}),
            MakeSample(7, 1, 4, {{"has_velocity", 1}}), MakeSample(67, 0, 0.01, {{"decay", 1}}),
            MakeSample(1, 0, 1, {})};
  }

 private:
  int StateCount(const Attributes& attributes) const override {
    return attributes.Flag("has_velocity") ? 1 : 0;
  }
};

class AdamWUpdateInfo : public UpdateInfo {
 public:
  std::string_view Summary() const override { return "One step of AdamW, with clipping."; }

  void Evaluate(const Call& call, const std::vector<Array>& inputs,
                const std::vector<Array>& outputs) const override {
    const auto weight = outputs[0].values<double>();
    const auto m = outputs[1].values<double>();
    const auto v = outputs[2].values<double>();
    Run<AdamWStep<double>>(call, inputs, outputs, [&](const auto& step, size_t i, double gradient) {
      step.Update(weight[i], m[i], v[i], gradient);
    });
  }

  std::vector<Sample> Samples() const override {
    return {MakeSample(131, 2, 1, {{"decay", 1}}), MakeSample(7, 2, 4, {}),
            MakeSample(1, 2, 0.01, {{"decay", 1}})};
  }

 private:
  int StateCount(const Attributes& attributes) const override { return 2; }
};

const bool kSgdUpdateRegistered = RegisterOp("SgdUpdate", std::make_unique<SgdUpdateInfo>());
const bool kAdamWUpdateRegistered = RegisterOp("AdamWUpdate", std::make_unique<AdamWUpdateInfo>());

}  // namespace
}  // namespace partita
