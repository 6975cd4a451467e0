// BatchNorm in parts. Each sum over the batch is an operator's output, so when the batch is split
// it is partial, and the ranks complete it before the next part runs.

#include <cmath>

#include "ops_info/op_info.h"
#include "ops_info/op_names.h"
#include "ops_info/ops/channel_order.h"
#include "ops_info/ops/checks.h"
#include "ops_info/ops/dims.h"
#include "ops_info/ops/formula_builder.h"
#include "ops_info/ops/functions.h"
#include "ops_info/ops/sample_inputs.h"

namespace partita {
namespace {

// All axes but the channels', which is the last.
std::vector<int64_t> OtherAxes(Value x) {
  std::vector<int64_t> axes = AllAxesOf(x);
  axes.pop_back();
  return axes;
}

double CountPerChannel(Value x) {
  double count = 1;
  for (const int64_t axis : OtherAxes(x)) count *= x.dim(axis);
  return count;
}

Value SumPerChannel(Value x) { return Reshape(WideSum(x, OtherAxes(x)), {x.dim(-1)}); }

// An operator whose inputs are some [N,...,C] tensors and then some [C] vectors, which are of the
// accumulator type. Its outputs are one such tensor, or else vectors.
class ChannelwiseInfo : public OpInfo {
 public:
  struct Operands {
    int tensors = 1;
    int vectors = 1;
    int vector_outputs = 0;
    double flops_per_element = 3;
  };

  explicit ChannelwiseInfo(Operands operands) : operands_(operands) {}

  std::vector<TensorType> Infer(const Attributes& attributes,
                                const std::vector<TensorType>& inputs) const override {
    ExpectCount(inputs, operands_.tensors + operands_.vectors);
    const TensorType& x = inputs[0];
    ExpectFloat(x, "the input");
    ExpectRankAtLeast(x, 2, "the input");
    const TensorType vector{AccumulatorOf(x.dtype), {x.shape.back()}};
    for (int i = 1; i < std::ssize(inputs); ++i) {
      ExpectType(inputs[i], i < operands_.tensors ? x : vector, fmt::format("input {}", i));
    }
    if (operands_.vector_outputs == 0) return {x};
    return std::vector(operands_.vector_outputs, vector);
  }

  Signature Factors(const OpTypes& types) const override {
    Signature signature;
    const Signature::Operand tensor = AddDims(signature, types.inputs[0].shape);
    const Signature::Operand vector = {tensor.back()};
    signature.inputs.assign(operands_.tensors, tensor);
    signature.inputs.resize(types.inputs.size(), vector);
    signature.outputs.assign(types.outputs.size(), operands_.vector_outputs > 0 ? vector : tensor);
    return signature;
  }

  Work WorkOf(const OpTypes& types) const override {
    return {operands_.flops_per_element * NumElements(types.inputs[0].shape), OperandBytes(types)};
  }

  std::vector<Sample> Samples() const override {
    std::vector<Sample> samples;
    for (const Shape& shape :
         {Shape{3, 5, 2, 4}, Shape{7, 19}, Shape{2, 37, 3}, Shape{2, 3, 1, 2, 2}}) {
      Sample& sample = samples.emplace_back();
      sample.inputs.assign(operands_.tensors, Floats(shape, -1, 3));
      sample.inputs.insert(sample.inputs.end(), operands_.vectors,
                           Floats({shape.back()}, 0.5, 1.5));
    }
    return samples;
  }

  Autocast AutocastOf(const Attributes& attributes, int input) const override {
    return input < operands_.tensors ? Autocast::kFollow : Autocast::kHigh;
  }

 protected:
  // Calls visit(offset, channel) for each element of `x`.
  template <typename Visitor>
  static void ForEachElement(const Array& x, const Visitor& visit) {
    const int64_t channels = x.shape().back();
    for (int64_t i = 0, size = x.size(); i < size; ++i) visit(i, i % channels);
  }

 private:
  Operands operands_;
};

class SquaredDeviationInfo : public ChannelwiseInfo {
 public:
  SquaredDeviationInfo() : ChannelwiseInfo({.vector_outputs = 1}) {}

  std::string_view Summary() const override {
    return "Each channel's sum of squared distances from its mean.";
  }

  std::vector<Value> Gradient(const Backward& backward) const override {
    const Value x = backward.inputs[0];
    const Value mean = backward.inputs[1];
    const Value slope = backward.output_gradients[0] * 2;
    std::vector<Value> gradients(2);
    if (backward.wanted[0]) {
      const Value zeros = Full(x.builder(), mean.shape(), 0, mean.dtype());
      gradients[0] = x.builder().Apply("BatchNormGrad", {x, x, mean, zeros, slope, zeros});
    }
    if (backward.wanted[1]) {
      const Value sum = SumPerChannel(x);
      gradients[1] = slope * (mean * CountPerChannel(x) - sum);
    }
    return gradients;
  }

  void Evaluate(const Call& call, const std::vector<Array>& inputs,
                const std::vector<Array>& outputs) const override {
    const auto x = inputs[0].values<double>();
    const auto mean = inputs[1].values<double>();
    const auto sum = outputs[0].values<double>();
    ForEachElement(inputs[0],
                   [&](int64_t i, int64_t c) { sum[c] += (x[i] - mean[c]) * (x[i] - mean[c]); });
  }
};

class BatchNormInfo : public ChannelwiseInfo {
 public:
  BatchNormInfo() : ChannelwiseInfo({.vectors = 4}) {}

  std::string_view Summary() const override {
    return "Normalises each channel by a given mean and variance, then scales and shifts it.";
  }

  std::vector<TensorType> Infer(const Attributes& attributes,
                                const std::vector<TensorType>& inputs) const override {
    const double epsilon = attributes.Float("epsilon");
    if (!(epsilon >= 0)) throw InputError("epsilon is {}, but must not be negative", epsilon);
    return ChannelwiseInfo::Infer(attributes, inputs);
  }

  std::vector<Value> Gradient(const Backward& backward) const override {
    const Value x = backward.inputs[0];
    const Value mean = backward.inputs[3];
    const Value dy = backward.output_gradients[0];
    const std::vector<bool>& wanted = backward.wanted;
    const bool from_batch = backward.attributes.Flag("from_batch");
    const Value inverse_deviation =
        Unary("Rsqrt", backward.inputs[4] + backward.attributes.Float("epsilon"));
    const Value gain = backward.inputs[1] * inverse_deviation;
    std::vector<Value> gradients(5);
    if (wanted[0] && !from_batch) gradients[0] = dy * Cast(gain, dy.dtype());
    const bool through_statistics = from_batch ? wanted[0] : wanted[3] || wanted[4];
    if (!through_statistics && !wanted[1] && !wanted[2]) return gradients;

    const std::vector<Value> sums = x.builder().ApplyMany("BatchNormSums", {dy, x, mean});
    gradients[1] = sums[1] * inverse_deviation;
    gradients[2] = sums[0];
    if (!through_statistics) return gradients;

    // These two are -dmean and -2 dvariance.
    const Value through_mean = gain * sums[0];
    const Value through_variance = gain * inverse_deviation * gradients[1];
    if (from_batch) {
      // One pass over x carries the statistics' gradients too, so they get none of their own.
      const double count = CountPerChannel(x);
      gradients[0] = x.builder().Apply(
          "BatchNormGrad", {dy, x, mean, gain, through_variance / -count, through_mean / -count});
    } else {
      gradients[3] = -through_mean;
      gradients[4] = through_variance * -0.5;
    }
    return gradients;
  }

  void Evaluate(const Call& call, const std::vector<Array>& inputs,
                const std::vector<Array>& outputs) const override {
    const auto x = inputs[0].values<double>();
    const auto scale = inputs[1].values<double>();
    const auto bias = inputs[2].values<double>();
    const auto mean = inputs[3].values<double>();
    const auto variance = inputs[4].values<double>();
    const auto y = outputs[0].values<double>();
    const double epsilon = call.attributes.Float("epsilon");
    ForEachElement(inputs[0], [&](int64_t i, int64_t c) {
      y[i] = (x[i] - mean[c]) / std::sqrt(variance[c] + epsilon) * scale[c] + bias[c];
    });
  }

  std::vector<Sample> Samples() const override {
    std::vector<Sample> samples = ChannelwiseInfo::Samples();
    for (Sample& sample : samples) sample.attributes.Set("epsilon", 0.01);
    return samples;
  }

  std::optional<Formula> AsFormula(const Call& call) const override {
    using enum ScalarOp;
    FormulaBuilder f(call);  // (x, scale, bias, mean, variance)
    const int epsilon = f.Add(
        {.kind = FormulaBuilder::Kind::kConstant, .constant = call.attributes.Float("epsilon")});
    const int gain = f.Apply(kMul, {1, f.Apply(kRsqrt, {f.Apply(kAdd, {4, epsilon})})});
    return f.Yields({f.Apply(kAdd, {f.Apply(kMul, {f.Apply(kSub, {0, 3}), gain}), 2})});
  }
};

class BatchNormSumsInfo : public ChannelwiseInfo {
 public:
  BatchNormSumsInfo()
      : ChannelwiseInfo({.tensors = 2, .vector_outputs = 2, .flops_per_element = 4}) {}

  std::string_view Summary() const override {
    return "Each channel's sums of dy and of dy (x - mean), for BatchNorm's gradient.";
  }

  void Evaluate(const Call& call, const std::vector<Array>& inputs,
                const std::vector<Array>& outputs) const override {
    const auto dy = inputs[0].values<double>();
    const auto x = inputs[1].values<double>();
    const auto mean = inputs[2].values<double>();
    const auto sum = outputs[0].values<double>();
    const auto weighted_sum = outputs[1].values<double>();
    ForEachElement(inputs[0], [&](int64_t i, int64_t c) {
      sum[c] += dy[i];
      weighted_sum[c] += dy[i] * (x[i] - mean[c]);
    });
  }

  std::optional<Formula> AsFormula(const Call& call) const override {
    using enum ScalarOp;
    FormulaBuilder f(call);  // (dy, x, mean)
    const int dy = f.Add({FormulaBuilder::Kind::kCopy, {0}});
    return f.YieldsSumsOf({dy, f.Apply(kMul, {0, f.Apply(kSub, {1, 2})})});
  }
};

class BatchNormGradInfo : public ChannelwiseInfo {
 public:
  BatchNormGradInfo() : ChannelwiseInfo({.tensors = 2, .vectors = 4, .flops_per_element = 5}) {}

  std::string_view Summary() const override {
    return "a dy + b (x - mean) + c, with a, b and c for each channel: BatchNorm's gradient.";
  }

  void Evaluate(const Call& call, const std::vector<Array>& inputs,
                const std::vector<Array>& outputs) const override {
    const auto dy = inputs[0].values<double>();
    const auto x = inputs[1].values<double>();
    const auto mean = inputs[2].values<double>();
    const auto a = inputs[3].values<double>();
    const auto b = inputs[4].values<double>();
    const auto c = inputs[5].values<double>();
    const auto dx = outputs[0].values<double>();
    ForEachElement(inputs[0], [&](int64_t i, int64_t channel) {
      dx[i] = a[channel] * dy[i] + b[channel] * (x[i] - mean[channel]) + c[channel];
    });
  }

  std::optional<Formula> AsFormula(const Call& call) const override {
    using enum ScalarOp;
    FormulaBuilder f(call);  // (dy, x, mean, a, b, c)
    const int centred = f.Apply(kAdd, {f.Apply(kMul, {f.Apply(kSub, {1, 2}), 4}), 5});
    return f.Yields({f.Apply(kAdd, {f.Apply(kMul, {0, 3}), centred})});
  }
};

const bool kSquaredDeviationRegistered =
    RegisterOp(ops::kSquaredDeviation, std::make_unique<SquaredDeviationInfo>());
const bool kBatchNormRegistered = RegisterOp(ops::kBatchNorm, std::make_unique<BatchNormInfo>());
const bool kBatchNormSumsRegistered =
    RegisterOp("BatchNormSums", std::make_unique<BatchNormSumsInfo>());
const bool kBatchNormGradRegistered =
    RegisterOp("BatchNormGrad", std::make_unique<BatchNormGradInfo>());

}  // namespace

BatchStatistics StatisticsOfBatch(Value x) {
  ExpectRankAtLeast(x.tensor().type(), 2, "BatchNorm's input");
  x = ChannelsLast(x);
  const double count = CountPerChannel(x);
  const Value mean = SumPerChannel(x) / count;
  return {mean, x.builder().Apply("SquaredDeviation", {x, mean}) / count};
}

Value BatchNorm(Value x, Value scale, Value bias, const BatchStatistics& statistics, double epsilon,
                bool from_batch) {
  std::vector<Value> inputs = {ChannelsLast(x)};
  for (const Value& vector : {scale, bias, statistics.mean, statistics.variance}) {
    inputs.push_back(Cast(vector, AccumulatorOf(x.dtype())));
  }
  return ChannelsFirst(
      x.builder().Apply("BatchNorm", inputs, {{"epsilon", epsilon}, {"from_batch", from_batch}}));
}

}  // namespace partita
