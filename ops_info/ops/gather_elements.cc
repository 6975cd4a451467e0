#include "ops_info/op_info.h"
#include "ops_info/op_names.h"
#include "ops_info/ops/checks.h"
#include "ops_info/ops/element_indexing.h"
#include "ops_info/ops/functions.h"
#include "ops_info/ops/loops.h"
#include "ops_info/ops/sample_inputs.h"

namespace partita {
namespace {

class GatherElementsInfo : public ElementIndexingInfo {
 public:
  std::string_view Summary() const override {
    return "Picks one element along an axis for each index.";
  }

  std::vector<TensorType> Infer(const Attributes& attributes,
                                const std::vector<TensorType>& inputs) const override {
    ExpectCount(inputs, 2);
    CheckIndices(attributes, inputs[0], inputs[1]);
    return {{inputs[0].dtype, inputs[1].shape}};
  }

  Signature Factors(const OpTypes& types) const override {
    Signature signature = InputFactors(types);
    signature.outputs = {signature.inputs[1]};
    return signature;
  }

  std::vector<Value> Gradient(const Backward& backward) const override {
    const Value data = backward.inputs[0];
    const Value zeros = Full(data.builder(), data.shape(), 0, data.dtype());
    return {ScatterElements(zeros, backward.inputs[1], backward.output_gradients[0],
                            backward.attributes.Int("axis"), "add"),
            Value()};
  }

  // It reads only the elements that it picks.
  Work WorkOf(const OpTypes& types) const override {
    return {.bytes = OperandBytes(
                {.inputs = {types.outputs[0], types.inputs[1]}, .outputs = types.outputs})};
  }

  void Evaluate(const Call& call, const std::vector<Array>& inputs,
                const std::vector<Array>& outputs) const override {
    VisitWide(inputs[0], [&]<typename T>(T) {
      const auto data = inputs[0].values<T>();
      const auto y = outputs[0].values<T>();
      ForEachIndexed(call, inputs[1], [&](int64_t i, int64_t at) { y[i] = data[at]; });
    });
  }

  std::vector<Sample> Samples() const override {
    return {{{Floats({5, 7}), Ints({5, 3}, -7, 6)}, {{"axis", 1}}},
            {{Floats({3, 4, 5}), Ints({3, 6, 2}, -6, 6)}, {{"axis", 1}}},
            {{Ints({4, 5}), Ints({6, 5}, 0, 3)}, {{"axis", 0}}},
            {{Bools({4, 5}), Ints({3, 2}, 0, 4)}, {{"axis", 1}}}};
  }

  bool SelectsFromFirstInput() const override { return true; }
};

const bool kRegistered = RegisterOp(ops::kGatherElements, std::make_unique<GatherElementsInfo>());

}  // namespace

Value GatherElements(Value data, Value indices, int axis) {
  return data.builder().Apply("GatherElements", {data, indices},
                              {{"axis", NormalizeAxis(axis, data.rank())}});
}

}  // namespace partita
