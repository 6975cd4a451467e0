// Fused(inputs...[, key]), whose attributes hold a Formula.

#include <algorithm>
#include <array>

#include "ops_info/fused/formula.h"
#include "ops_info/op_names.h"
#include "ops_info/ops/checks.h"
#include "ops_info/ops/dropout_mask.h"
#include "ops_info/ops/fused_info.h"
#include "ops_info/ops/sample_inputs.h"

namespace partita {
namespace {

using enum ScalarOp;
using Kind = Formula::Instruction::Kind;

double Compute(ScalarOp op, double a, double b) {
#define PARTITA_UNARY(name) \
  case k##name: return scalar::name(a);
#define PARTITA_BINARY(name) \
  case k##name: return scalar::name(a, b);
  switch (op) {
    PARTITA_UNARY_OPS(PARTITA_UNARY)
    PARTITA_BINARY_OPS(PARTITA_BINARY)
  }
#undef PARTITA_UNARY
#undef PARTITA_BINARY
  FailCheck("op is a ScalarOp", __FILE__, __LINE__);
}

// `kept` is what dropout does to this position's values.
double Compute(const Formula::Instruction& instruction, const std::vector<double>& values,
               std::optional<double> kept) {
  const std::vector<int>& at = instruction.operands;
  switch (instruction.kind) {
    case Kind::kScalar: return Compute(instruction.op, values[at.front()], values[at.back()]);
    case Kind::kWhere: return values[values[at[0]] != 0 ? at[1] : at[2]];
    case Kind::kConstant: return instruction.constant;
    case Kind::kDropout: return kept ? values[at[0]] / *kept : 0;
    case Kind::kCopy: break;
  }
  return values[at[0]];
}

double OperationsIn(const Formula::Instruction& instruction) {
  constexpr std::array kDivisions = {kDiv, kSqrt, kRsqrt, kReciprocal};
  constexpr std::array kSeries = {kSigmoid,  kTanh, kExp,      kLog,          kErf,     kGelu,
                                  kGeluTanh, kSilu, kSoftplus, kSin,          kCos,     kPow,
                                  kMod,      kFMod, kGeluGrad, kGeluTanhGrad, kSiluGrad};
  if (instruction.kind != Kind::kScalar) return instruction.kind == Kind::kDropout ? 16 : 1;
  if (std::ranges::count(kDivisions, instruction.op) > 0) return 4;
  return std::ranges::count(kSeries, instruction.op) > 0 ? 12 : 1;
}

// `code` is as in the attribute.
Sample MakeSample(Shape shape, std::vector<Sample::Input> inputs, const std::string& code,
                  std::vector<Formula::Result> results,
                  std::optional<Formula::Dropout> dropout = std::nullopt) {
  const int count = inputs.size() - (dropout ? 1 : 0);
  Attributes attributes = AttributesOf({std::move(shape), count, {}, std::move(results), dropout});
  attributes.Set("code", code);
  return {std::move(inputs), attributes};
}

class FusedElementwiseInfo : public FusedInfo {
 public:
  std::string_view Summary() const override {
    return "Elementwise operators in one pass, with broadcasts, casts and sums of columns.";
  }

  std::vector<TensorType> Infer(const Attributes& attributes,
                                const std::vector<TensorType>& inputs) const override {
    const Formula formula = FormulaOf(attributes);
    ExpectValidShape(formula.shape);
    ExpectCount(inputs, formula.inputs + (formula.dropout ? 1 : 0));
    if (formula.dropout) ExpectDropout(formula.dropout->rate, inputs.back());
    for (int i = 0; i < formula.inputs; ++i) {
      if (inputs[i].dtype != DType::kBool) ExpectNarrowFloat(inputs[i], "an input");
      ExpectRank(inputs[i], formula.shape.size(), "an input");
      ExpectBroadcastsTo(inputs[i], formula.shape, "an input");
    }
    return formula.ResultTypes();
  }

  Work WorkOf(const OpTypes& types) const override {
    const Formula formula = FormulaOf(types.attributes);
    Shape counts;  // How many different numbers each value takes, or a little fewer.
    for (int i = 0; i < formula.inputs; ++i) counts.push_back(NumElements(types.inputs[i].shape));
    Work work{.bytes = OperandBytes(types)};
    for (const Formula::Instruction& instruction : formula.instructions) {
      int64_t count = 1;
      for (const int operand : instruction.operands) count = std::max(count, counts[operand]);
      counts.push_back(count);
      work.flops += OperationsIn(instruction) * count;
    }
    return work;
  }

  void Evaluate(const Call& call, const std::vector<Array>& inputs,
                const std::vector<Array>& outputs) const override {
    const Formula formula = FormulaOf(call.attributes);
    std::vector<Array> expanded;
    for (int i = 0; i < formula.inputs; ++i) {
      const StridedCopy expand{formula.shape, 0, BroadcastStrides(inputs[i].shape(), formula.shape),
                               0, RowMajorStrides(formula.shape)};
      CopyOnHost(expand, sizeof(double), inputs[i].CastTo(DType::kFloat64).data(),
                 expanded.emplace_back(DType::kFloat64, formula.shape).data());
    }
    std::vector<double> values;
    for (int64_t at = 0, count = NumElements(formula.shape); at < count; ++at) {
      values.clear();
      for (const Array& input : expanded) values.push_back(input.values<double>()[at]);
      std::optional<double> kept;
      if (const auto& dropout = formula.dropout) {
        const auto key = inputs.back().values<int64_t>();
        if (Keep(key[0], key[1], dropout->stream, dropout->GlobalIndex(at, key[2]), dropout->rate))
          kept = 1 - dropout->rate;
      }
      for (const auto& instruction : formula.instructions) {
        values.push_back(Compute(instruction, values, kept));
      }
      for (size_t i = 0; i < outputs.size(); ++i) {
        const auto [value, dtype, summed] = formula.results[i];
        if (dtype == DType::kBool) {
          outputs[i].values<int64_t>()[at] = values[value] != 0;
        } else if (summed) {
          outputs[i].values<double>()[at % formula.columns()] += values[value];
        } else {
          outputs[i].values<double>()[at] = values[value];
        }
      }
    }
  }

  std::vector<Sample> Samples() const override {
    constexpr DType kFloat = DType::kFloat32;
    const Sample::Input key = Ints({3}, 0, 99);
    return {MakeSample({67}, {Floats({67}), Floats({67})}, "Silu 0, Mul 2 1",
                       {{3}, {2, DType::kBFloat16}}),
            MakeSample({37, 24}, {Floats({37, 24}), Floats({1, 24}), Floats({1, 24}, 1, 2)},
                       "Constant 0.25, Add 2 3, Rsqrt 4, Sub 0 1, Mul 6 5, Relu 7",
                       {{8}, {7, kFloat, true}, {8, DType::kFloat16, true}}),
            MakeSample({3, 5, 6},
                       {Bools({3, 1, 6}), Floats({1, 5, 1}), Floats({1, 1, 1}), Floats({3, 5, 6})},
                       "Where 0 1 3, Less 4 2, Copy 1, Copy 3",
                       {{4, DType::kFloat16}, {5, DType::kBool}, {6}, {7}}),
            MakeSample({6, 16}, {Floats({6, 16}), Floats({1, 16}), key}, "Add 0 1, Dropout 2",
                       {{3}}, Formula::Dropout{0.3, 5, 64, 32, 128, 384}),
            MakeSample({42}, {Floats({42}), key}, "Dropout 0, Add 1 0", {{2}},
                       Formula::Dropout{0.5, 1, 3, 7, 21, 63})};
  }

  // One that sums or drops is the end of a chain already.
  std::optional<Formula> AsFormula(const Call& call) const override {
    Formula formula = FormulaOf(call.attributes);
    if (formula.dropout || std::ranges::any_of(formula.results, &Formula::Result::summed))
      return std::nullopt;
    return formula;
  }

  std::string Detail(const Attributes& attributes) const override {
    return attributes.String("code");
  }
};

const bool kRegistered = RegisterOp(ops::kFused, std::make_unique<FusedElementwiseInfo>());

}  // namespace
}  // namespace partita
