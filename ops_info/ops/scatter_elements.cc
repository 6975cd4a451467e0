#include <algorithm>
#include <string>

#include "ops_info/op_info.h"
#include "ops_info/ops/checks.h"
#include "ops_info/ops/element_indexing.h"
#include "ops_info/ops/functions.h"
#include "ops_info/ops/loops.h"
#include "ops_info/ops/sample_inputs.h"
#include "ops_info/ops/scalar_functions.h"

namespace partita {
namespace {

template <typename T>
auto CombinerOf(const std::string& reduction) -> T (*)(T, T) {
  if (reduction == "none") return [](T, T update) { return update; };
  if (reduction == "add") return scalar::Add<T>;
  if (reduction == "mul") return scalar::Mul<T>;
  if (reduction == "max") return scalar::Max<T>;
  if (reduction == "min") return scalar::Min<T>;
  throw InputError("the reduction '{}' is not none, add, mul, max or min", reduction);
}

// The gradients of the data and of the updates, under each reduction.
class ScatterGradients {
 public:
  explicit ScatterGradients(const Backward& backward)
      : reduction_(backward.attributes.String("reduction")),
        axis_(backward.attributes.Int("axis")),
        data_(backward.inputs[0]),
        indices_(backward.inputs[1]),
        updates_(backward.inputs[2]),
        y_(backward.outputs[0]),
        dy_(backward.output_gradients[0]) {}

  Value OfData() {
    if (reduction_ == "none") return Put(dy_, Filled(updates_, 0, dy_.dtype()), "none");
    if (reduction_ == "add") return dy_;
    if (reduction_ == "mul") return Put(dy_, updates_, "mul");
    ShareAmongTies();
    return OnlyWhere(data_wins_, share_);
  }

  Value OfUpdates() {
    if (reduction_ == "none") return OfOverwrites();
    if (reduction_ == "add") return Pick(dy_);
    if (reduction_ == "mul") return OfFactors();
    ShareAmongTies();
    return OnlyWhere(update_wins_, Pick(share_));
  }

 private:
  // Of several updates to one place, only the last counts.
  Value OfOverwrites() const {
    Shape along_axis(indices_.rank(), 1);
    along_axis[axis_] = indices_.dim(axis_);
    const Value positions =
        Expand(Reshape(Iota(dy_.builder(), indices_.dim(axis_)), along_axis), indices_.shape());
    const Value last = Put(Filled(data_, 0, DType::kInt64), positions, "none");
    const Value is_last = Binary("Equal", Pick(last), positions);
    return OnlyWhere(is_last, Pick(dy_));
  }

  // Each factor's gradient is the product of the others, which is zero if one of those is.
  Value OfFactors() const {
    const Value is_zero = Binary("Equal", updates_, ScalarLike(updates_, 0));
    const Value own_zeros = Cast(is_zero, DType::kInt64);
    const Value zeros = Put(Filled(data_, 0, DType::kInt64), own_zeros, "add");
    const Value no_other_zero = Binary("Equal", Pick(zeros), own_zeros);
    const Value nonzero = Where(is_zero, ScalarLike(updates_, 1), updates_);
    return OnlyWhere(no_other_zero, Pick(dy_ * Put(data_, nonzero, "mul")) / nonzero);
  }

  // All that equal a maximum or minimum share its gradient evenly.
  void ShareAmongTies() {
    if (share_) return;
    data_wins_ = Binary("Equal", data_, y_);
    update_wins_ = Binary("Equal", updates_, Pick(y_));
    const Value own = Cast(data_wins_, DType::kInt64);
    const Value ties = Put(own, Cast(update_wins_, DType::kInt64), "add");
    share_ = dy_ / Cast(ties, dy_.dtype());
  }

  static Value Filled(Value like, double value, DType dtype) {
    return Full(like.builder(), like.shape(), value, dtype);
  }
  static Value OnlyWhere(Value condition, Value x) { return Where(condition, x, ScalarLike(x, 0)); }
  Value Pick(Value from) const { return GatherElements(from, indices_, axis_); }
  Value Put(Value into, Value values, std::string_view reduction) const {
    return ScatterElements(into, indices_, values, axis_, reduction);
  }

  std::string reduction_;
  int axis_;
  Value data_, indices_, updates_, y_, dy_;
  Value data_wins_, update_wins_, share_;  // Set by ShareAmongTies.
};

class ScatterElementsInfo : public ElementIndexingInfo {
 public:
  std::string_view Summary() const override {
    return "Writes or combines one update along an axis for each index, in order.";
  }

  std::vector<TensorType> Infer(const Attributes& attributes,
                                const std::vector<TensorType>& inputs) const override {
    ExpectCount(inputs, 3);
    CheckIndices(attributes, inputs[0], inputs[1]);
    ExpectType(inputs[2], {inputs[0].dtype, inputs[1].shape}, "the update tensor");
    const std::string& reduction = attributes.String("reduction");
    CombinerOf<double>(reduction);
    if (reduction != "none") ExpectNumber(inputs[0], "the data");
    return {inputs[0]};
  }

  Signature Factors(const OpTypes& types) const override {
    Signature signature = InputFactors(types);
    signature.inputs.push_back(signature.inputs[1]);
    signature.outputs = {signature.inputs[0]};
    return signature;
  }

  std::vector<Value> Gradient(const Backward& backward) const override {
    ScatterGradients gradients(backward);
    return {backward.wanted[0] ? gradients.OfData() : Value(), Value(),
            backward.wanted[2] ? gradients.OfUpdates() : Value()};
  }

  Work WorkOf(const OpTypes& types) const override {
    const double updates = NumElements(types.inputs[2].shape);
    return {updates, OperandBytes(types) + 2 * updates * SizeOf(types.inputs[2].dtype)};
  }

  void Evaluate(const Call& call, const std::vector<Array>& inputs,
                const std::vector<Array>& outputs) const override {
    VisitWide(inputs[0], [&]<typename T>(T) {
      const auto combine = CombinerOf<T>(call.attributes.String("reduction"));
      const auto updates = inputs[2].values<T>();
      const auto y = outputs[0].values<T>();
      std::ranges::copy(inputs[0].values<T>(), y.begin());
      ForEachIndexed(call, inputs[1],
                     [&](int64_t i, int64_t at) { y[at] = combine(y[at], updates[i]); });
    });
  }

  std::vector<Sample> Samples() const override {
    std::vector<Sample> samples;
    for (const std::string reduction : {"none", "add", "mul", "max", "min"}) {
      const auto along = [&](int axis) {
        return Attributes{{"axis", axis}, {"reduction", reduction}};
      };
      samples.push_back({{Floats({5, 7}), Ints({5, 4}, -7, 6), Floats({5, 4})}, along(1)});
      samples.push_back({{Floats({3, 4, 5}), Ints({3, 6, 2}, -6, 6), Floats({3, 6, 2})}, along(1)});
      samples.push_back({{Ints({4, 5}), Ints({6, 5}, 0, 3), Ints({6, 5})}, along(0)});
    }
    samples.push_back(
        {{Bools({4, 5}), Ints({3, 4}, 0, 4), Bools({3, 4})}, {{"axis", 1}, {"reduction", "none"}}});
    return samples;
  }
};

const bool kRegistered = RegisterOp("ScatterElements", std::make_unique<ScatterElementsInfo>());

}  // namespace

Value ScatterElements(Value data, Value indices, Value updates, int axis,
                      std::string_view reduction) {
  return data.builder().Apply(
      "ScatterElements", {data, indices, updates},
      {{"axis", NormalizeAxis(axis, data.rank())}, {"reduction", std::string(reduction)}});
}

}  // namespace partita
