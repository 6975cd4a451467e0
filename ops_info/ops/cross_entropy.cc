// Cross-entropy in parts, so that the classes may be split. With shift the row's maximum and w the
// smoothed one-hot label, a row's loss is log(sum_exp) - target, where
//   sum_exp = sum over v of exp(x[v] - shift),   target = sum over v of w[v] * (x[v] - shift).

#include <cmath>

#include "ops_info/op_info.h"
#include "ops_info/op_names.h"
#include "ops_info/ops/checks.h"
#include "ops_info/ops/dims.h"
#include "ops_info/ops/functions.h"
#include "ops_info/ops/sample_inputs.h"

namespace partita {
namespace {

// Inputs: the logits [..., classes], the labels [...], then `row_inputs` floats [...].
class CrossEntropyPartInfo : public OpInfo {
 public:
  explicit CrossEntropyPartInfo(int row_inputs) : row_inputs_(row_inputs) {}

  Signature Factors(const OpTypes& types) const override {
    Signature signature;
    const Signature::Operand rows = AddDims(signature, types.inputs[1].shape);
    Signature::Operand logits = rows;
    logits.push_back({signature.Add("v", types.inputs[0].shape.back(), FactorKind::kContiguous)});
    signature.inputs = {logits};
    signature.inputs.resize(types.inputs.size(), rows);
    for (const TensorType& output : types.outputs) {
      signature.outputs.push_back(output.shape.size() == rows.size() ? rows : logits);
    }
    return signature;
  }

  Work WorkOf(const OpTypes& types) const override {
    return {4.0 * NumElements(types.inputs[0].shape), OperandBytes(types)};
  }

  std::vector<Sample> Samples() const override {
    std::vector<Sample> samples;
    for (const auto& [rows, classes, smoothing] : {std::tuple(Shape{2, 3}, 11, 0.0),
                                                   {Shape{5}, 67, 0.1},
                                                   {Shape{19}, 2, 0.0},
                                                   {Shape{}, 5, 0.3}}) {
      Shape shape = rows;
      shape.push_back(classes);
      Sample sample{{Floats(shape, -3, 3), Ints(rows, -1, classes - 1)},
                    {{"smoothing", smoothing}, {"classes", classes}}};
      sample.inputs.insert(sample.inputs.end(), row_inputs_, Floats(rows, 2, 3));
      samples.push_back(sample);
    }
    return samples;
  }

  bool Differentiable(int input) const override { return input == 0; }
  Autocast AutocastOf(const Attributes& attributes, int input) const override {
    return input == 0 ? Autocast::kFollow : Autocast::kHigh;
  }
  std::optional<int64_t> IndexLimit(const OpTypes& types, int input) const override {
    if (input != 1) return std::nullopt;
    return types.attributes.Int("classes");
  }

 protected:
  // Returns the type of a float for each row.
  TensorType CheckOperands(const Attributes& attributes,
                           const std::vector<TensorType>& inputs) const {
    ExpectCount(inputs, 2 + row_inputs_);
    const TensorType& logits = inputs[0];
    ExpectFloat(logits, "the logit tensor");
    ExpectRankAtLeast(logits, 1, "the logit tensor");
    if (attributes.Int("classes") != logits.shape.back()) {
      throw InputError("the logits {} do not have {} classes", ToString(logits),
                       attributes.Int("classes"));
    }
    const double smoothing = attributes.Float("smoothing");
    if (!(smoothing >= 0 && smoothing <= 1)) {
      throw InputError("label smoothing is {}, but must be from 0 to 1", smoothing);
    }
    const TensorType row{AccumulatorOf(logits.dtype),
                         {logits.shape.begin(), logits.shape.end() - 1}};
    ExpectType(inputs[1], {DType::kInt64, row.shape}, "the label tensor");
    for (size_t i = 2; i < inputs.size(); ++i)
      ExpectType(inputs[i], row, fmt::format("input {}", i));
    return row;
  }

  // Calls visit(offset, row, x - shift, w) for each logit.
  template <typename Visitor>
  static void ForEachLogit(const Call& call, const std::vector<Array>& inputs,
                           const Visitor& visit) {
    const auto logits = inputs[0].values<double>();
    const auto labels = inputs[1].values<int64_t>();
    const auto shift = inputs[2].values<double>();
    const int64_t held = inputs[0].shape().back();
    const int64_t first = call.input_shards[0].Begin(inputs[1].shape().size());
    const double smoothing = call.attributes.Float("smoothing");
    const double floor = smoothing / call.attributes.Int("classes");
    for (int64_t row = 0; row < std::ssize(labels); ++row) {
      for (int64_t v = 0; v < held; ++v) {
        const double weight = floor + (first + v == labels[row] ? 1 - smoothing : 0);
        visit(row * held + v, row, logits[row * held + v] - shift[row], weight);
      }
    }
  }

 private:
  int row_inputs_;
};

class CrossEntropySumsInfo : public CrossEntropyPartInfo {
 public:
  CrossEntropySumsInfo() : CrossEntropyPartInfo(1) {}

  std::string_view Summary() const override {
    return "The two sums over the classes that give each row's cross-entropy.";
  }

  std::vector<TensorType> Infer(const Attributes& attributes,
                                const std::vector<TensorType>& inputs) const override {
    return std::vector(2, CheckOperands(attributes, inputs));
  }

  std::vector<Value> Gradient(const Backward& backward) const override {
    const Value shift = backward.inputs[2];
    std::vector<Value> inputs = backward.inputs;
    for (const Value& gradient : backward.output_gradients) {
      inputs.push_back(gradient ? gradient
                                : Full(shift.builder(), shift.shape(), 0, shift.dtype()));
    }
    return {shift.builder().Apply("CrossEntropyGrad", inputs, backward.attributes), Value(),
            Value()};
  }

  void Evaluate(const Call& call, const std::vector<Array>& inputs,
                const std::vector<Array>& outputs) const override {
    const auto sum_exp = outputs[0].values<double>();
    const auto target = outputs[1].values<double>();
    ForEachLogit(call, inputs, [&](int64_t, int64_t row, double shifted, double weight) {
      sum_exp[row] += std::exp(shifted);
      if (weight != 0) target[row] += weight * shifted;  // A masked logit is -inf.
    });
  }
};

class CrossEntropyGradInfo : public CrossEntropyPartInfo {
 public:
  CrossEntropyGradInfo() : CrossEntropyPartInfo(3) {}

  std::string_view Summary() const override {
    return "The logits' gradient, from those of CrossEntropySums's two outputs.";
  }

  std::vector<TensorType> Infer(const Attributes& attributes,
                                const std::vector<TensorType>& inputs) const override {
    CheckOperands(attributes, inputs);
    return {inputs[0]};
  }

  void Evaluate(const Call& call, const std::vector<Array>& inputs,
                const std::vector<Array>& outputs) const override {
    const auto d_sum_exp = inputs[3].values<double>();
    const auto d_target = inputs[4].values<double>();
    const auto dx = outputs[0].values<double>();
    ForEachLogit(call, inputs, [&](int64_t i, int64_t row, double shifted, double weight) {
      dx[i] = d_sum_exp[row] * std::exp(shifted) + d_target[row] * weight;
    });
  }

  bool MayOverwrite(int input) const override { return input == 0; }
};

const bool kCrossEntropySumsRegistered =
    RegisterOp(ops::kCrossEntropySums, std::make_unique<CrossEntropySumsInfo>());
const bool kCrossEntropyGradRegistered =
    RegisterOp(ops::kCrossEntropyGrad, std::make_unique<CrossEntropyGradInfo>());

}  // namespace

Value CrossEntropy(Value logits, Value labels, double smoothing, int64_t ignored) {
  GraphBuilder& builder = logits.builder();
  ExpectRankAtLeast(logits.tensor().type(), 1, "the logit tensor");
  Shape rows = logits.shape();
  rows.pop_back();
  // The loss does not depend on the shift, so no gradient flows through it.
  const Value largest =
      builder.Apply("ReduceMax", {logits}, {{"axes", Shape{logits.rank() - 1}}, {"wide", 1}});
  const std::vector<Value> sums =
      builder.ApplyMany("CrossEntropySums", {logits, labels, Reshape(largest, rows)},
                        {{"smoothing", smoothing}, {"classes", logits.dim(-1)}});
  const Value loss = Unary("Log", sums[0]) - sums[1];
  const Value is_ignored =
      Binary("Equal", labels, builder.Constant(Array::FromInts({}, {ignored})));
  return Where(is_ignored, ScalarLike(loss, 0), loss);
}

}  // namespace partita
