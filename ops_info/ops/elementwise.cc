#include "ops_info/ops/elementwise.h"

#include "ops_info/ops/checks.h"
#include "ops_info/ops/dims.h"
#include "ops_info/ops/formula_builder.h"
#include "ops_info/ops/functions.h"
#include "ops_info/ops/loops.h"
#include "ops_info/ops/sample_inputs.h"

namespace partita {
namespace {

enum class Domain : uint8_t { kFloat, kNumber, kBool, kAny };

// An operator's types and its function on the wide types. Unary ones ignore the second argument.
struct Arithmetic {
  int arity = 1;
  Domain domain = Domain::kAny;
  bool gives_bool = false;
  double (*on_floats)(double, double) = nullptr;
  int64_t (*on_ints)(int64_t, int64_t) = nullptr;
};

template <ScalarOp kOp, int kArity, typename T>
T Compute(T a, T b) {
  if constexpr (kArity == 1) {
    return ScalarFunction<kOp>()(a);
  } else {
    return ScalarFunction<kOp>()(a, b);
  }
}

template <ScalarOp kOp, int kArity, Domain kDomain>
Arithmetic MakeArithmetic(bool gives_bool) {
  Arithmetic arithmetic{kArity, kDomain, gives_bool};
  if constexpr (kDomain != Domain::kBool) arithmetic.on_floats = Compute<kOp, kArity, double>;
  if constexpr (kDomain != Domain::kFloat) arithmetic.on_ints = Compute<kOp, kArity, int64_t>;
  return arithmetic;
}

Arithmetic ArithmeticOf(ScalarOp op) {
#define CASE(name, arity, domain, gives_bool) \
  case ScalarOp::k##name:                     \
    return MakeArithmetic<ScalarOp::k##name, arity, Domain::domain>(gives_bool);
#define UNARY_FLOAT(name) CASE(name, 1, kFloat, false)
#define UNARY_NUMBER(name) CASE(name, 1, kNumber, false)
#define UNARY_TEST(name) CASE(name, 1, kFloat, true)
#define UNARY_BOOL(name) CASE(name, 1, kBool, true)
#define BINARY_FLOAT(name) CASE(name, 2, kFloat, false)
#define BINARY_NUMBER(name) CASE(name, 2, kNumber, false)
#define COMPARISON(name) CASE(name, 2, kAny, true)
#define BINARY_BOOL(name) CASE(name, 2, kBool, true)
  switch (op) {
    PARTITA_UNARY_FLOAT_OPS(UNARY_FLOAT)
    PARTITA_UNARY_NUMBER_OPS(UNARY_NUMBER)
    PARTITA_UNARY_TEST_OPS(UNARY_TEST)
    PARTITA_UNARY_BOOL_OPS(UNARY_BOOL)
    PARTITA_BINARY_FLOAT_OPS(BINARY_FLOAT)
    PARTITA_BINARY_NUMBER_OPS(BINARY_NUMBER)
    PARTITA_COMPARISON_OPS(COMPARISON)
    PARTITA_BINARY_BOOL_OPS(BINARY_BOOL)
  }
  FailCheck("op is a ScalarOp", __FILE__, __LINE__);
}

class ElementwiseInfo : public OpInfo {
 public:
  explicit ElementwiseInfo(const ElementwiseRow& row)
      : row_(row), arithmetic_(ArithmeticOf(row.op)) {}

  std::string_view Summary() const override { return row_.summary; }

  std::vector<TensorType> Infer(const Attributes& attributes,
                                const std::vector<TensorType>& inputs) const override {
    ExpectCount(inputs, arithmetic_.arity);
    const TensorType& a = inputs.front();
    if (arithmetic_.domain == Domain::kFloat) ExpectFloat(a, "the input");
    if (arithmetic_.domain == Domain::kNumber) ExpectNumber(a, "the input");
    if (arithmetic_.domain == Domain::kBool) ExpectDType(a, DType::kBool, "the input");
    ExpectDType(inputs.back(), a.dtype, "the second input");
    const Shape shape = BroadcastShapes(a.shape, inputs.back().shape);
    ExpectValidShape(shape);
    return {{arithmetic_.gives_bool ? DType::kBool : a.dtype, shape}};
  }

  Signature Factors(const OpTypes& types) const override { return BroadcastSignature(types); }

  std::vector<Value> Gradient(const Backward& backward) const override {
    if (row_.gradients[0] == nullptr) return OpInfo::Gradient(backward);
    const ElementwiseOperands operands{backward.output_gradients[0], backward.inputs.front(),
                                       backward.inputs.back(), backward.outputs[0]};
    std::vector<Value> gradients(arithmetic_.arity);
    for (int i = 0; i < arithmetic_.arity; ++i) {
      if (!backward.wanted[i]) continue;
      const Value full = row_.gradients[i](operands);
      if (full) gradients[i] = SumToShape(full, backward.inputs[i].shape());
    }
    return gradients;
  }

  void Evaluate(const Call& call, const std::vector<Array>& inputs,
                const std::vector<Array>& outputs) const override {
    if (!IsFloat(inputs[0].dtype())) {
      Map<int64_t>(arithmetic_.on_ints, inputs, outputs[0]);
    } else if (arithmetic_.gives_bool) {
      Map<int64_t>(arithmetic_.on_floats, inputs, outputs[0]);
    } else {
      Map<double>(arithmetic_.on_floats, inputs, outputs[0]);
    }
  }

  std::vector<Sample> Samples() const override {
    std::vector<std::vector<Shape>> shapes = {{{5, 67}}, {{2, 3, 4}}, {{}}};
    if (arithmetic_.arity == 2) {
      shapes = {{{5, 19}, {5, 19}},
                {{2, 3, 17}, {17}},
                {{3, 1}, {2, 3, 5}},
                {{3, 1, 5}, {1, 4, 1}},
                {{2, 3, 2, 5}, {3, 1, 1}},
                {{7, 5}, {}},
                {{}, {21}}};
    }
    std::vector<Sample> samples;
    const auto add = [&](const auto& make_input) {
      for (const std::vector<Shape>& operands : shapes) {
        Sample& sample = samples.emplace_back();
        for (size_t i = 0; i < operands.size(); ++i) {
          sample.inputs.push_back(make_input(operands[i], row_.sample_ranges[i]));
        }
      }
    };
    using Range = ElementwiseRow::Range;
    const Domain domain = arithmetic_.domain;
    if (domain != Domain::kBool) {
      add([](const Shape& shape, Range range) { return Floats(shape, range.low, range.high); });
    }
    if (domain == Domain::kNumber || domain == Domain::kAny) {
      add([](const Shape& shape, Range) { return Ints(shape, -5, 5); });
    }
    if (domain == Domain::kBool || domain == Domain::kAny) {
      add([](const Shape& shape, Range) { return Bools(shape); });
    }
    return samples;
  }

  bool Differentiable(int input) const override { return !arithmetic_.gives_bool; }
  bool MayOverwrite(int input) const override { return true; }
  Autocast AutocastOf(const Attributes& attributes, int input) const override {
    return row_.autocast;
  }

  std::optional<Formula> AsFormula(const Call& call) const override {
    FormulaBuilder f(call);
    return f.Yields(
        {f.Apply(row_.op, arithmetic_.arity == 1 ? std::vector{0} : std::vector{0, 1})});
  }
  bool IsFasterAsFormula() const override { return true; }
  Smoothness SmoothnessOf() const override { return row_.smoothness; }
  bool IsComparison() const override { return arithmetic_.domain == Domain::kAny; }

 private:
  template <typename Out, typename In>
  static void Map(In (*function)(In, In), const std::vector<Array>& inputs, const Array& output) {
    const auto a = inputs.front().values<In>();
    const auto b = inputs.back().values<In>();
    const auto y = output.values<Out>();
    const auto compute = [&](int64_t i, const auto& at) { y[i] = function(a[at[0]], b[at[1]]); };
    ForEachBroadcast(output.shape(), compute, inputs.front(), inputs.back());
  }

  ElementwiseRow row_;
  Arithmetic arithmetic_;
};

}  // namespace

bool RegisterElementwise(std::initializer_list<ElementwiseRow> rows) {
  for (const ElementwiseRow& row : rows) {
    RegisterOp(std::string(NameOf(row.op)), std::make_unique<ElementwiseInfo>(row));
  }
  return true;
}

Value Unary(std::string_view op, Value x) { return x.builder().Apply(op, {x}); }
Value Binary(std::string_view op, Value a, Value b) { return a.builder().Apply(op, {a, b}); }
Value ScalarLike(Value like, double value) { return like.builder().Scalar(value, like.dtype()); }

Value operator-(Value x) { return Unary("Neg", x); }
Value operator+(Value a, Value b) { return Binary("Add", a, b); }
Value operator-(Value a, Value b) { return Binary("Sub", a, b); }
Value operator*(Value a, Value b) { return Binary("Mul", a, b); }
Value operator/(Value a, Value b) { return Binary("Div", a, b); }
Value operator+(Value a, double b) { return a + ScalarLike(a, b); }
Value operator-(Value a, double b) { return a - ScalarLike(a, b); }
Value operator*(Value a, double b) { return a * ScalarLike(a, b); }
Value operator/(Value a, double b) { return a / ScalarLike(a, b); }

}  // namespace partita
