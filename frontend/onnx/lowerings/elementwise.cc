#include <cmath>

#include "frontend/onnx/lowerings/lowering.h"

namespace partita::frontend {
namespace {

Value IsNegative(Value x) { return Binary("Less", x, ScalarLike(x, 0)); }
Value IsPositive(Value x) { return Binary("Less", ScalarLike(x, 0), x); }

// By choosing, not by Max and Min, so that the gradient at a bound is PyTorch's: all of it.
Value Clamp(Value x, Value low, Value high) {
  if (low) x = Where(Binary("Less", x, low), low, x);
  return high ? Where(Binary("Less", high, x), high, x) : x;
}

Value HardSigmoid(Value x, double alpha, double beta) {
  return Clamp(x * alpha + beta, ScalarLike(x, 0), ScalarLike(x, 1));
}

// Exp sees no positive number, which could overflow and spoil the other branch's gradient.
Value Elu(Value x, double alpha) {
  const Value positive = IsPositive(x);
  return Where(positive, x, (Unary("Exp", Where(positive, ScalarLike(x, 0), x)) - 1) * alpha);
}

Value Fold(std::string_view op, const Values& inputs) {
  Value result = inputs[0];
  for (size_t i = 1; i < inputs.size(); ++i) result = Binary(op, result, inputs[i]);
  return result;
}

Value LowerPow(NodeContext& node) {
  const Value base = node.In(0);
  const DType dtype = IsFloat(node.In(1).dtype()) ? node.In(1).dtype() : base.dtype();
  return Cast(Binary("Pow", Cast(base, dtype), Cast(node.In(1), dtype)), base.dtype());
}

Value LowerIsInf(NodeContext& node) {
  const Value x = node.In(0);
  Value found = Unary("IsInf", x);
  if (node.Int("detect_negative", 1) == 0) found = Binary("And", found, IsPositive(x));
  if (node.Int("detect_positive", 1) == 0) found = Binary("And", found, IsNegative(x));
  return found;
}

Values LowerCastLike(NodeContext& node) {
  const Value x = node.In(0);
  const DType dtype = node.In(1).dtype();
  return {SizeOf(x) == 0 ? node.Empty(dtype, x.shape()) : Cast(x, dtype)};
}

Values LowerDropout(NodeContext& node) {
  LoweringState& state = node.state();
  const Value x = node.In(0);
  const int64_t stream = state.dropout_nodes++;
  double rate = 0;
  if (node.Has(2) && node.KnownInt(2) != 0) rate = node.Has(1) ? node.KnownFloat(1) : 0.5;
  rate = state.options.training ? state.options.dropout.value_or(rate) : 0;
  if (!(rate >= 0 && rate < 1)) throw InputError("its rate is {}; it must be in [0, 1)", rate);
  if (rate == 0) return {x, node.Filled(x.shape(), 1, DType::kBool)};
  Values outputs = {Dropout(x, rate, stream)};
  if (node.Wants(1)) {
    outputs.push_back(IsPositive(Dropout(node.Filled(x.shape(), 1, x.dtype()), rate, stream)));
  }
  return outputs;
}

}  // namespace

void AddElementwiseLowerings(LoweringTable& table) {
  const auto add = [&](const std::string& op, auto lower, int since = 6) {
    table[op] = {[lower](NodeContext& node) { return Values{lower(node)}; }, since};
  };
  const auto add_unary = [&](const std::string& op, auto lower) {
    add(op, [lower](NodeContext& node) { return lower(node.In(0), node); });
  };
  for (const char* op :
       {"Abs", "Ceil", "Cos", "Erf", "Exp", "Floor", "IsNaN", "Log", "Neg", "Not", "Reciprocal",
        "Relu", "Round", "Sigmoid", "Sign", "Sin", "Softplus", "Sqrt", "Tanh"}) {
    add(op, [op](NodeContext& node) { return Unary(op, node.In(0)); });
  }
  for (const char* op : {"Add", "And", "Div", "Equal", "Less", "LessOrEqual", "Max", "Min", "Mul",
                         "Or", "Sub", "Xor"}) {
    add(op, [op](NodeContext& node) { return Fold(op, node.Inputs()); }, 7);
  }
  add("Sum", [](NodeContext& node) { return Fold("Add", node.Inputs()); });
  add("Mean", [](NodeContext& node) { return Fold("Add", node.Inputs()) / node.Inputs().size(); });
  add("Greater", [](NodeContext& node) { return Binary("Less", node.In(1), node.In(0)); }, 7);
  add("GreaterOrEqual",
      [](NodeContext& node) { return Binary("LessOrEqual", node.In(1), node.In(0)); });
  add("Mod", [](NodeContext& node) {
    return Binary(node.Int("fmod", 0) != 0 ? "FMod" : "Mod", node.In(0), node.In(1));
  });
  add("Pow", LowerPow, 7);
  add("IsInf", LowerIsInf);
  add("Where", [](NodeContext& node) { return Where(node.In(0), node.In(1), node.In(2)); });
  add(
      "Clip",
      [](NodeContext& node) { return Clamp(node.In(0), node.InOrNone(1), node.InOrNone(2)); }, 11);
  add("Cast", [](NodeContext& node) {
    return Cast(node.In(0), GraphTypeOf(DTypeFromOnnx(node.node().attributes.Int("to"))));
  });
  table["CastLike"] = {.lower = LowerCastLike, .takes_empty = true};
  table["Dropout"] = {LowerDropout};

  using Context = const NodeContext&;
  add_unary("Gelu", [](Value x, Context node) {
    return Unary(node.Choice("approximate", {"none", "tanh"}) == "none" ? "Gelu" : "GeluTanh", x);
  });
  add_unary("Swish",
            [](Value x, Context node) { return x * Unary("Sigmoid", x * node.Float("alpha", 1)); });
  add_unary("LeakyRelu", [](Value x, Context node) {
    return Where(IsPositive(x), x, x * node.Float("alpha", 0.01));
  });
  add_unary("PRelu", [](Value x, Context node) { return Where(IsPositive(x), x, x * node.In(1)); });
  add_unary("ThresholdedRelu", [](Value x, Context node) {
    return Where(Binary("Less", ScalarLike(x, node.Float("alpha", 1)), x), x, ScalarLike(x, 0));
  });
  add_unary("Elu", [](Value x, Context node) { return Elu(x, node.Float("alpha", 1)); });
  add_unary("Celu", [](Value x, Context node) {
    return Elu(x / node.Float("alpha", 1), 1) * node.Float("alpha", 1);
  });
  add_unary("Selu", [](Value x, Context node) {
    return Elu(x, node.Float("alpha", 1.6732632423543772)) *
           node.Float("gamma", 1.0507009873554805);
  });
  add_unary("HardSigmoid", [](Value x, Context node) {
    return HardSigmoid(x, node.Float("alpha", 0.2), node.Float("beta", 0.5));
  });
  add_unary("HardSwish", [](Value x, Context) { return x * HardSigmoid(x, 1.0 / 6, 0.5); });
  add_unary("Mish", [](Value x, Context) { return x * Unary("Tanh", Unary("Softplus", x)); });
  add_unary("Softsign", [](Value x, Context) { return x / (Unary("Abs", x) + 1); });
  add_unary("Tan", [](Value x, Context) {
    const Value sine = Unary("Sin", x);
    return sine / Unary("Cos", x);
  });
}

}  // namespace partita::frontend
