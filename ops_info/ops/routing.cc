#include "ops_info/ops/routing.h"

#include "ops_info/op_info.h"
#include "ops_info/ops/checks.h"
#include "ops_info/ops/sample_inputs.h"

namespace partita {
namespace {

void ExpectIds(const TensorType& ids) {
  ExpectDType(ids, DType::kInt64, "the tensor of ids");
  ExpectRank(ids, 3, "the tensor of ids");
}

Signature::Operand AddIdDims(Signature& signature, const Shape& ids) {
  return {{signature.Add("b", ids[0])},
          {signature.Add("s", ids[1])},
          {signature.Add("k", ids[2], FactorKind::kWhole)}};
}

class RoutingInfo : public OpInfo {
 public:
  std::string_view Summary() const override {
    return "The experts that a router chose, unchanged. It shows the step its scores and its bias.";
  }

  std::vector<TensorType> Infer(const Attributes& attributes,
                                const std::vector<TensorType>& inputs) const override {
    ExpectCount(inputs, inputs.size() > 2 ? 3 : 2);
    const TensorType& ids = inputs[0];
    const TensorType& shares = inputs[1];
    ExpectIds(ids);
    ExpectFloat(shares, "the tensor of shares");
    ExpectRank(shares, 3, "the tensor of shares");
    const int64_t experts = shares.shape[2];
    ExpectType(shares, {shares.dtype, {ids.shape[0], ids.shape[1], experts}},
               "the tensor of shares");
    if (inputs.size() > 2) ExpectType(inputs[2], {shares.dtype, {experts}}, "the bias");
    return {ids};
  }

  Signature Factors(const OpTypes& types) const override {
    Signature signature;
    const Signature::Operand ids = AddIdDims(signature, types.inputs[0].shape);
    const Signature::Dim experts = {
        signature.Add("e", types.inputs[1].shape[2], FactorKind::kWhole)};
    signature.inputs = {ids, {ids[0], ids[1], experts}};
    if (types.inputs.size() > 2) signature.inputs.push_back(Signature::Operand(1, experts));
    signature.outputs = {ids};
    return signature;
  }

  std::vector<Sample> Samples() const override {
    return {{{Ints({2, 5, 3}, 0, 6), Floats({2, 5, 7})}},
            {{Ints({3, 4, 1}, 0, 3), Floats({3, 4, 4}), Floats({4})}}};
  }

  bool IsView() const override { return true; }
  bool Differentiable(int input) const override { return false; }
  // A bias moves by steps that 16 bits would lose.
  Autocast AutocastOf(const Attributes& attributes, int input) const override {
    return Autocast::kHigh;
  }
};

class ExpertLoadInfo : public OpInfo {
 public:
  std::string_view Summary() const override {
    return "How often each expert was chosen, in all or in each row.";
  }

  std::vector<TensorType> Infer(const Attributes& attributes,
                                const std::vector<TensorType>& inputs) const override {
    ExpectCount(inputs, 1);
    ExpectIds(inputs[0]);
    const int64_t experts = attributes.Int("experts");
    if (experts < 1) throw InputError("there must be an expert, but there are {}", experts);
    const Shape shape =
        attributes.Flag("by_row") ? Shape{inputs[0].shape[0], 1, experts} : Shape{experts};
    ExpectValidShape(shape);
    return {{DType::kInt64, shape}};
  }

  Signature Factors(const OpTypes& types) const override {
    Signature signature;
    const Signature::Operand ids = AddIdDims(signature, types.inputs[0].shape);
    const Signature::Dim experts = {
        signature.Add("e", types.outputs[0].shape.back(), FactorKind::kWhole)};
    signature.inputs = {ids};
    signature.outputs = {types.attributes.Flag("by_row")
                             ? Signature::Operand{ids[0], Signature::Dim(), experts}
                             : Signature::Operand(1, experts)};
    return signature;
  }

  Work WorkOf(const OpTypes& types) const override {
    return {static_cast<double>(NumElements(types.inputs[0].shape)), OperandBytes(types)};
  }

  void Evaluate(const Call& call, const std::vector<Array>& inputs,
                const std::vector<Array>& outputs) const override {
    const auto ids = inputs[0].values<int64_t>();
    const auto counts = outputs[0].values<int64_t>();
    const int64_t experts = outputs[0].shape().back();
    const int64_t in_row = inputs[0].shape()[1] * inputs[0].shape()[2];
    const bool by_row = call.attributes.Flag("by_row");
    for (int64_t i = 0; i < std::ssize(ids); ++i) {
      if (ids[i] >= 0 && ids[i] < experts) ++counts[(by_row ? i / in_row * experts : 0) + ids[i]];
    }
  }

  std::vector<Sample> Samples() const override {
    return {{{Ints({3, 11, 2}, -1, 6)}, {{"experts", 6}, {"by_row", 0}}},
            {{Ints({4, 7, 3}, -1, 4)}, {{"experts", 5}, {"by_row", 1}}},
            {{Ints({2, 5, 1}, 2, 2)}, {{"experts", 300}, {"by_row", 1}}}};
  }

  bool Differentiable(int input) const override { return false; }
};

const bool kRoutingRegistered =
    RegisterOp(std::string(kRoutingOp), std::make_unique<RoutingInfo>());
const bool kLoadRegistered =
    RegisterOp(std::string(kExpertLoadOp), std::make_unique<ExpertLoadInfo>());

}  // namespace

Value RoutedBy(Value ids, Value shares, Value bias) {
  std::vector<Value> inputs = {ids, shares};
  if (bias) {
    if (bias.tensor().kind != TensorKind::kParameter)
      throw InputError("a router's bias must be a parameter, but '{}' is not", bias.tensor().name);
    inputs.push_back(bias);
  }
  return ids.builder().Apply(kRoutingOp, inputs);
}

Value ExpertLoad(Value ids, int64_t experts, bool by_row) {
  return ids.builder().Apply(kExpertLoadOp, {ids},
                             {{"experts", experts}, {"by_row", int64_t{by_row}}});
}

}  // namespace partita
