// ReduceSum, ReduceMax and ReduceMin{axes, wide}. The reduced dimensions stay, with extent 1.

#include <algorithm>
#include <functional>
#include <limits>

#include "ops_info/op_info.h"
#include "ops_info/op_names.h"
#include "ops_info/ops/checks.h"
#include "ops_info/ops/dims.h"
#include "ops_info/ops/formula_builder.h"
#include "ops_info/ops/functions.h"
#include "ops_info/ops/loops.h"
#include "ops_info/ops/sample_inputs.h"
#include "ops_info/ops/scalar_functions.h"

namespace partita {
namespace {

template <typename T>
T IdentityOf(Reduction reduction) {
  using Limits = std::numeric_limits<T>;
  if (reduction == Reduction::kSum) return 0;
  if (reduction == Reduction::kMin)
    return Limits::has_infinity ? Limits::infinity() : Limits::max();
  return Limits::has_infinity ? -Limits::infinity() : Limits::min();
}

template <typename T>
T Combine(Reduction reduction, T a, T b) {
  if (reduction == Reduction::kSum) return scalar::Add(a, b);
  return reduction == Reduction::kMax ? scalar::Max(a, b) : scalar::Min(a, b);
}

class ReduceInfo : public OpInfo {
 public:
  ReduceInfo(Reduction reduction, std::string_view summary)
      : reduction_(reduction), summary_(summary) {}

  std::string_view Summary() const override { return summary_; }

  std::vector<TensorType> Infer(const Attributes& attributes,
                                const std::vector<TensorType>& inputs) const override {
    ExpectCount(inputs, 1);
    ExpectNumber(inputs[0], "the input");
    const std::vector<int64_t>& axes = attributes.Ints("axes");
    TensorType result = inputs[0];
    int64_t previous = -1;
    for (const int64_t axis : axes) {
      if (axis <= previous || axis >= std::ssize(result.shape)) {
        throw InputError("{} must be distinct axes of {}, in order", ToString(axes),
                         ToString(inputs[0]));
      }
      result.shape[axis] = 1;
      previous = axis;
    }
    if (attributes.Flag("wide")) result.dtype = AccumulatorOf(result.dtype);
    return {result};
  }

  Signature Factors(const OpTypes& types) const override {
    Signature signature{.reduction = reduction_};
    signature.inputs = signature.outputs = {AddDims(signature, types.inputs[0].shape)};
    for (const int64_t axis : types.attributes.Ints("axes")) signature.outputs[0][axis].clear();
    return signature;
  }

  std::vector<Value> Gradient(const Backward& backward) const override {
    const Value x = backward.inputs[0];
    const Value dy = backward.output_gradients[0];
    if (reduction_ == Reduction::kSum) return {Expand(Cast(dy, x.dtype()), x.shape())};
    // Ties share the gradient evenly.
    const Value is_extreme = Binary("Equal", x, Cast(backward.outputs[0], x.dtype()));
    const Value ties = WideSum(Cast(is_extreme, x.dtype()), backward.attributes.Ints("axes"));
    const Value share = Cast(Cast(dy, ties.dtype()) / ties, x.dtype());
    return {Where(is_extreme, share, ScalarLike(x, 0))};
  }

  Work WorkOf(const OpTypes& types) const override {
    return {static_cast<double>(NumElements(types.inputs[0].shape)), OperandBytes(types)};
  }

  void Evaluate(const Call& call, const std::vector<Array>& inputs,
                const std::vector<Array>& outputs) const override {
    VisitWide(inputs[0], [&]<typename T>(T) {
      const auto x = inputs[0].values<T>();
      const auto y = outputs[0].values<T>();
      std::ranges::fill(y, IdentityOf<T>(reduction_));
      const auto add = [&](int64_t i, const auto& at) {
        y[at[0]] = Combine(reduction_, y[at[0]], x[i]);
      };
      ForEachBroadcast(inputs[0].shape(), add, outputs[0]);
    });
  }

  std::vector<Sample> Samples() const override {
    return {{{Floats({3, 5, 7})}, {{"axes", Shape{1}}}},
            {{Floats({5, 67}, -3, -1)}, {{"axes", Shape{1}}, {"wide", 1}}},
            {{Floats({4, 9, 5}, 1, 3)}, {{"axes", Shape{0, 1}}}},
            {{Floats({3, 4, 5, 2})}, {{"axes", Shape{0, 2, 3}}, {"wide", 1}}},
            {{Floats({2, 3, 2, 3, 2})}, {{"axes", Shape{1, 3}}}},
            {{Floats({7, 11})}, {{"axes", Shape{0, 1}}}},
            {{Floats({3, 1})}, {{"axes", Shape{1}}}},
            {{Ints({4, 5, 3})}, {{"axes", Shape{0, 2}}}}};
  }

  Autocast AutocastOf(const Attributes& attributes, int input) const override {
    const bool may_overflow = reduction_ == Reduction::kSum && !attributes.Flag("wide");
    return may_overflow ? Autocast::kHigh : Autocast::kFollow;
  }

  std::optional<Formula> AsFormula(const Call& call) const override {
    if (reduction_ != Reduction::kSum) return std::nullopt;
    FormulaBuilder f(call);
    return f.YieldsSumsOf({f.Add({FormulaBuilder::Kind::kCopy, {0}})});
  }

  Smoothness SmoothnessOf() const override {
    return reduction_ == Reduction::kSum ? Smoothness::kSmooth : Smoothness::kKinked;
  }

 private:
  Reduction reduction_;
  std::string_view summary_;
};

bool Register(std::string name, Reduction reduction, std::string_view summary) {
  return RegisterOp(std::move(name), std::make_unique<ReduceInfo>(reduction, summary));
}

const bool kSumRegistered = Register(ops::kReduceSum, Reduction::kSum, "The sum over some axes.");
const bool kMaxRegistered =
    Register(ops::kReduceMax, Reduction::kMax, "The maximum over some axes.");
const bool kMinRegistered = Register("ReduceMin", Reduction::kMin, "The minimum over some axes.");

Value Reduce(std::string_view op, Value x, std::vector<int64_t> axes, bool keep_dims,
             bool wide = false) {
  if (axes.empty()) return wide ? Cast(x, AccumulatorOf(x.dtype())) : x;
  for (int64_t& axis : axes) axis = NormalizeAxis(axis, x.rank());
  std::ranges::sort(axes);
  Attributes attributes = {{"axes", axes}};
  if (wide) attributes.Set("wide", 1);
  const Value kept = x.builder().Apply(op, {x}, attributes);
  if (keep_dims) return kept;
  Shape shape;
  for (int d = 0; d < x.rank(); ++d) {
    if (!std::ranges::binary_search(axes, d)) shape.push_back(x.dim(d));
  }
  return Reshape(kept, shape);
}

}  // namespace

Value ReduceSum(Value x, std::vector<int64_t> axes, bool keep_dims) {
  return Reduce("ReduceSum", x, std::move(axes), keep_dims);
}

Value ReduceMax(Value x, std::vector<int64_t> axes, bool keep_dims) {
  return Reduce("ReduceMax", x, std::move(axes), keep_dims);
}

Value ReduceMin(Value x, std::vector<int64_t> axes, bool keep_dims) {
  return Reduce("ReduceMin", x, std::move(axes), keep_dims);
}

Value WideSum(Value x, std::vector<int64_t> axes) {
  return Reduce("ReduceSum", x, std::move(axes), /*keep_dims=*/true, /*wide=*/true);
}

Value ReduceMean(Value x, std::vector<int64_t> axes, bool keep_dims) {
  if (axes.empty()) return x;
  double count = 1;
  for (const int64_t axis : axes) count *= x.dim(NormalizeAxis(axis, x.rank()));
  // Neither the sum nor the count need fit in 16 bits.
  const Value sum = Reduce("ReduceSum", x, std::move(axes), keep_dims, IsHalf(x.dtype()));
  return Cast(sum / count, x.dtype());
}

Value SumToShape(Value x, const Shape& shape) {
  ExpectBroadcastsTo({x.dtype(), shape}, x.shape(), "the sum");
  const int skipped = x.rank() - std::ssize(shape);
  std::vector<int64_t> axes;
  for (int d = 0; d < x.rank(); ++d) {
    if (x.dim(d) != (d < skipped ? 1 : shape[d - skipped])) axes.push_back(d);
  }
  return Reshape(ReduceSum(x, axes, /*keep_dims=*/true), shape);
}

}  // namespace partita
