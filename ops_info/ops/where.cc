#include "ops_info/op_info.h"
#include "ops_info/op_names.h"
#include "ops_info/ops/checks.h"
#include "ops_info/ops/dims.h"
#include "ops_info/ops/formula_builder.h"
#include "ops_info/ops/functions.h"
#include "ops_info/ops/loops.h"
#include "ops_info/ops/sample_inputs.h"

namespace partita {
namespace {

class WhereInfo : public OpInfo {
 public:
  std::string_view Summary() const override { return "a where the condition holds, else b."; }

  std::vector<TensorType> Infer(const Attributes& attributes,
                                const std::vector<TensorType>& inputs) const override {
    ExpectCount(inputs, 3);
    ExpectDType(inputs[0], DType::kBool, "the condition");
    ExpectDType(inputs[2], inputs[1].dtype, "the second choice");
    const Shape shape =
        BroadcastShapes(BroadcastShapes(inputs[0].shape, inputs[1].shape), inputs[2].shape);
    ExpectValidShape(shape);
    return {{inputs[1].dtype, shape}};
  }

  Signature Factors(const OpTypes& types) const override { return BroadcastSignature(types); }

  std::vector<Value> Gradient(const Backward& backward) const override {
    const Value condition = backward.inputs[0];
    const Value dy = backward.output_gradients[0];
    const Value zero = ScalarLike(dy, 0);
    std::vector<Value> gradients(3);
    if (backward.wanted[1]) {
      gradients[1] = SumToShape(Where(condition, dy, zero), backward.inputs[1].shape());
    }
    if (backward.wanted[2]) {
      gradients[2] = SumToShape(Where(condition, zero, dy), backward.inputs[2].shape());
    }
    return gradients;
  }

  void Evaluate(const Call& call, const std::vector<Array>& inputs,
                const std::vector<Array>& outputs) const override {
    VisitWide(outputs[0], [&]<typename T>(T) {
      const auto condition = inputs[0].values<int64_t>();
      const auto a = inputs[1].values<T>();
      const auto b = inputs[2].values<T>();
      const auto y = outputs[0].values<T>();
      const auto choose = [&](int64_t i, const auto& at) {
        y[i] = condition[at[0]] != 0 ? a[at[1]] : b[at[2]];
      };
      ForEachBroadcast(outputs[0].shape(), choose, inputs[0], inputs[1], inputs[2]);
    });
  }

  std::vector<Sample> Samples() const override {
    return {{{Bools({5, 19}), Floats({5, 19}), Floats({5, 19})}},
            {{Bools({2, 1, 1, 7}), Floats({2, 3, 4, 7}), Floats({})}},
            {{Bools({3, 1}), Floats({5}), Floats({2, 1, 1})}},
            {{Bools({3, 5}), Ints({}), Ints({3, 5})}},
            {{Bools({4}), Bools({3, 4}), Bools({3, 1})}}};
  }

  bool Differentiable(int input) const override { return input != 0; }
  bool MayOverwrite(int input) const override { return true; }

  std::optional<Formula> AsFormula(const Call& call) const override {
    FormulaBuilder f(call);
    return f.Yields({f.Add({FormulaBuilder::Kind::kWhere, {0, 1, 2}})});
  }
  bool IsFasterAsFormula() const override { return true; }
};

const bool kRegistered = RegisterOp(ops::kWhere, std::make_unique<WhereInfo>());

}  // namespace

Value Where(Value condition, Value if_true, Value if_false) {
  return condition.builder().Apply("Where", {condition, if_true, if_false});
}

}  // namespace partita
