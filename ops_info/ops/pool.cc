// MaxPool, SumPool and their gradients. Each has a window's attributes and `kernel`.

#include <cmath>

#include "ops_info/op_info.h"
#include "ops_info/ops/channel_order.h"
#include "ops_info/ops/checks.h"
#include "ops_info/ops/dims.h"
#include "ops_info/ops/functions.h"
#include "ops_info/ops/sample_inputs.h"
#include "ops_info/ops/window.h"

namespace partita {
namespace {

TensorType Pooled(const Attributes& attributes, const TensorType& input) {
  const TensorType x = ChannelsFirst(input);
  ExpectImage(x, "the input");
  const Shape positions =
      WindowPositions(WindowOf(attributes), SpatialOf(x.shape), attributes.Ints("kernel"));
  return {x.dtype, ChannelsLast(WithSpatial(x.shape[0], x.shape[1], positions))};
}

Attributes PoolAttributes(const Shape& kernel, const Window& window) {
  Attributes attributes = ToAttributes(window);
  attributes.Set("kernel", kernel);
  return attributes;
}

// The taps of one [spatial...] plane, and the means to visit every plane of x and y.
class Planes {
 public:
  Planes(const Attributes& attributes, const Shape& x, const Shape& y)
      : taps_(TapsOf(WindowOf(attributes), SpatialOf(x), attributes.Ints("kernel"))),
        count_(x[0] * x[1]),
        channels_(x[1]),
        x_size_(NumElements(SpatialOf(x))),
        y_size_(NumElements(SpatialOf(y))) {}

  // Calls visit(offset in x, offset in y), taking each window's elements in row-major order.
  template <typename Visitor>
  void ForEachTap(const Visitor& visit) const {
    for (int64_t plane = 0; plane < count_; ++plane) {
      const int64_t n = plane / channels_;
      const int64_t c = plane % channels_;
      for (const Tap& tap : taps_) {
        visit((n * x_size_ + tap.input) * channels_ + c,
              (n * y_size_ + tap.output) * channels_ + c);
      }
    }
  }

  // The offset in x of each window's first maximum, or of a NaN; -1 if it holds only padding.
  std::vector<int64_t> Maxima(std::span<const double> x) const {
    std::vector<int64_t> best(count_ * y_size_, -1);
    ForEachTap([&](int64_t in, int64_t out) {
      if (best[out] < 0 || x[in] > x[best[out]] || std::isnan(x[in])) best[out] = in;
    });
    return best;
  }

 private:
  std::vector<Tap> taps_;
  int64_t count_;
  int64_t channels_;
  int64_t x_size_;
  int64_t y_size_;
};

// A forward operator takes x to y; a backward one takes dy, and perhaps x, to dx.
class PoolInfo : public OpInfo {
 public:
  explicit PoolInfo(bool forward) : forward_(forward) {}

  Signature Factors(const OpTypes& types) const override {
    const Shape x = XShape(types);
    Signature signature;
    const Signature::Operand planes = {{signature.Add("n", x[0])}, {signature.Add("c", x[1])}};
    const auto with_spatial = [&](const Shape& shape, std::string_view prefix) {
      Signature::Operand dims = planes;
      for (const Signature::Dim& dim : AddWholeDims(signature, SpatialOf(shape), prefix))
        dims.push_back(dim);
      return ChannelsLast(dims);
    };
    const Signature::Operand x_dims = with_spatial(x, "x");
    const Signature::Operand y_dims = with_spatial(YShape(types), "y");
    signature.inputs = {forward_ ? x_dims : y_dims};
    signature.inputs.resize(types.inputs.size(), x_dims);
    signature.outputs = {forward_ ? y_dims : x_dims};
    return signature;
  }

  Work WorkOf(const OpTypes& types) const override {
    const double windows = NumElements(YShape(types));
    return {windows * NumElements(types.attributes.Ints("kernel")), OperandBytes(types)};
  }

  // Those of a forward operator.
  std::vector<Sample> Samples() const override {
    return {
        {{Floats({2, 7, 6, 3})}, PoolAttributes({3, 3}, {{2, 2}, {1, 1}, {1, 1}, {1, 1}})},
        {{Floats({3, 5, 4, 2}, -2, -1)}, PoolAttributes({2, 2}, {{2, 2}, {1, 1}, {0, 0}, {0, 0}})},
        {{Floats({2, 6, 5, 2}, -2, -1)}, PoolAttributes({2, 3}, {{1, 2}, {2, 1}, {0, 1}, {1, 2}})},
        {{Floats({2, 5, 3})}, PoolAttributes({2}, {{1}, {1}, {2}, {3}})},
        {{Floats({1, 4, 3, 5, 2})},
         PoolAttributes({2, 3, 2}, {{2, 1, 3}, {1, 1, 1}, {0, 1, 0}, {1, 0, 0}})}};
  }

 protected:
  Planes PlanesOf(const Call& call) const { return {call.attributes, XShape(call), YShape(call)}; }

 private:
  // Both with channels first.
  Shape XShape(const OpTypes& types) const {
    return ChannelsFirst((forward_ ? types.inputs : types.outputs)[0].shape);
  }
  Shape YShape(const OpTypes& types) const {
    return ChannelsFirst((forward_ ? types.outputs : types.inputs)[0].shape);
  }

  bool forward_;
};

class MaxPoolInfo : public PoolInfo {
 public:
  MaxPoolInfo() : PoolInfo(/*forward=*/true) {}

  std::string_view Summary() const override {
    return "Each window's maximum; -inf for a window that holds only padding.";
  }

  std::vector<TensorType> Infer(const Attributes& attributes,
                                const std::vector<TensorType>& inputs) const override {
    ExpectCount(inputs, 1);
    return {Pooled(attributes, inputs[0])};
  }

  std::vector<Value> Gradient(const Backward& backward) const override {
    const Value dy = backward.output_gradients[0];
    return {dy.builder().Apply("MaxPoolGrad", {dy, backward.inputs[0]}, backward.attributes)};
  }

  void Evaluate(const Call& call, const std::vector<Array>& inputs,
                const std::vector<Array>& outputs) const override {
    const auto x = inputs[0].values<double>();
    const auto y = outputs[0].values<double>();
    const std::vector<int64_t> best = PlanesOf(call).Maxima(x);
    for (size_t i = 0; i < y.size(); ++i) y[i] = best[i] < 0 ? -INFINITY : x[best[i]];
  }

  Smoothness SmoothnessOf() const override { return Smoothness::kKinked; }
};

class MaxPoolGradInfo : public PoolInfo {
 public:
  MaxPoolGradInfo() : PoolInfo(/*forward=*/false) {}

  std::string_view Summary() const override {
    return "MaxPool's gradient, which goes to each window's first maximum.";
  }

  std::vector<TensorType> Infer(const Attributes& attributes,
                                const std::vector<TensorType>& inputs) const override {
    ExpectCount(inputs, 2);
    ExpectType(inputs[0], Pooled(attributes, inputs[1]), "dy");
    return {inputs[1]};
  }

  void Evaluate(const Call& call, const std::vector<Array>& inputs,
                const std::vector<Array>& outputs) const override {
    const auto dy = inputs[0].values<double>();
    const auto dx = outputs[0].values<double>();
    const std::vector<int64_t> best = PlanesOf(call).Maxima(inputs[1].values<double>());
    for (size_t i = 0; i < dy.size(); ++i) {
      if (best[i] >= 0) dx[best[i]] += dy[i];
    }
  }

  std::vector<Sample> Samples() const override {
    std::vector<Sample> samples = PoolInfo::Samples();
    Sample all_ties = samples[0];
    all_ties.inputs[0].low = all_ties.inputs[0].high;
    samples.push_back(all_ties);
    for (auto& [inputs, attributes] : samples) {
      inputs.insert(inputs.begin(), {Pooled(attributes, inputs[0].type)});
    }
    return samples;
  }

  // The place of each window's maximum, in a byte where channels are packed.
  int64_t GpuScratchBytes(const OpTypes& types) const override {
    const Shape& windows = types.inputs[0].shape;
    const bool packed =
        windows.back() % 8 == 0 && NumElements(types.attributes.Ints("kernel")) <= INT8_MAX;
    return NumElements(windows) * (packed ? sizeof(int8_t) : sizeof(int32_t));
  }
};

class SumPoolInfo : public PoolInfo {
 public:
  SumPoolInfo() : PoolInfo(/*forward=*/true) {}

  std::string_view Summary() const override { return "Each window's sum."; }

  std::vector<TensorType> Infer(const Attributes& attributes,
                                const std::vector<TensorType>& inputs) const override {
    ExpectCount(inputs, 1);
    return {Pooled(attributes, inputs[0])};
  }

  std::vector<Value> Gradient(const Backward& backward) const override {
    const Value dy = backward.output_gradients[0];
    Attributes attributes = backward.attributes;
    attributes.Set("spatial", SpatialOf(ChannelsFirst(backward.inputs[0].shape())));
    return {dy.builder().Apply("SumPoolGrad", {dy}, attributes)};
  }

  void Evaluate(const Call& call, const std::vector<Array>& inputs,
                const std::vector<Array>& outputs) const override {
    const auto x = inputs[0].values<double>();
    const auto y = outputs[0].values<double>();
    PlanesOf(call).ForEachTap([&](int64_t in, int64_t out) { y[out] += x[in]; });
  }
};

class SumPoolGradInfo : public PoolInfo {
 public:
  SumPoolGradInfo() : PoolInfo(/*forward=*/false) {}

  std::string_view Summary() const override { return "SumPool's gradient."; }

  std::vector<TensorType> Infer(const Attributes& attributes,
                                const std::vector<TensorType>& inputs) const override {
    ExpectCount(inputs, 1);
    const TensorType& dy = inputs[0];
    ExpectImage(dy, "dy");
    const Shape shape = WithSpatial(dy.shape[0], dy.shape.back(), attributes.Ints("spatial"));
    const TensorType x{dy.dtype, ChannelsLast(shape)};
    ExpectType(dy, Pooled(attributes, x), "dy");
    return {x};
  }

  void Evaluate(const Call& call, const std::vector<Array>& inputs,
                const std::vector<Array>& outputs) const override {
    const auto dy = inputs[0].values<double>();
    const auto dx = outputs[0].values<double>();
    PlanesOf(call).ForEachTap([&](int64_t in, int64_t out) { dx[in] += dy[out]; });
  }

  std::vector<Sample> Samples() const override {
    std::vector<Sample> samples = PoolInfo::Samples();
    for (auto& [inputs, attributes] : samples) {
      attributes.Set("spatial", SpatialOf(ChannelsFirst(inputs[0].type.shape)));
      inputs = {{Pooled(attributes, inputs[0].type)}};
    }
    return samples;
  }
};

const bool kMaxPoolRegistered = RegisterOp("MaxPool", std::make_unique<MaxPoolInfo>());
const bool kMaxPoolGradRegistered = RegisterOp("MaxPoolGrad", std::make_unique<MaxPoolGradInfo>());
const bool kSumPoolRegistered = RegisterOp("SumPool", std::make_unique<SumPoolInfo>());
const bool kSumPoolGradRegistered = RegisterOp("SumPoolGrad", std::make_unique<SumPoolGradInfo>());

}  // namespace

Value MaxPool(Value x, const Shape& kernel, const Window& window) {
  return ChannelsFirst(
      x.builder().Apply("MaxPool", {ChannelsLast(x)}, PoolAttributes(kernel, window)));
}

Value SumPool(Value x, const Shape& kernel, const Window& window) {
  return ChannelsFirst(
      x.builder().Apply("SumPool", {ChannelsLast(x)}, PoolAttributes(kernel, window)));
}

}  // namespace partita
