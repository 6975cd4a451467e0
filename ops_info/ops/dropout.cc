#include "ops_info/op_info.h"
#include "ops_info/ops/checks.h"
#include "ops_info/ops/dims.h"
#include "ops_info/ops/dropout_mask.h"
#include "ops_info/ops/formula_builder.h"
#include "ops_info/ops/functions.h"
#include "ops_info/ops/sample_inputs.h"

namespace partita {
namespace {

// Nothing unless the shard is evenly spaced runs of the whole tensor.
std::optional<Formula::Dropout> MaskOf(const Call& call) {
  const Shard flat{{call.input_shards[0].Spans()}};
  StridedCopy runs = Simplify(CopyOut(flat));
  int64_t run = 1;
  if (runs.source_strides.back() == 1) {
    run = runs.extents.back();
    runs.extents.pop_back();
  }
  if (runs.extents.size() > 1) return std::nullopt;
  return Formula::Dropout{call.attributes.Float("rate"),
                          call.attributes.Int("stream"),
                          runs.source_offset,
                          run,
                          runs.extents.empty() ? 0 : runs.source_strides[0],
                          flat.BatchStride(0)};
}

class DropoutInfo : public OpInfo {
 public:
  std::string_view Summary() const override {
    return "Zeroes elements at random, by global index, and scales the rest.";
  }

  std::vector<TensorType> Infer(const Attributes& attributes,
                                const std::vector<TensorType>& inputs) const override {
    ExpectCount(inputs, 2);
    ExpectFloat(inputs[0], "the input");
    ExpectDropout(attributes.Float("rate"), inputs[1]);
    attributes.Int("stream");
    return {inputs[0]};
  }

  Signature Factors(const OpTypes& types) const override {
    Signature signature;
    signature.inputs = signature.outputs = {AddDims(signature, types.inputs[0].shape)};
    signature.inputs.push_back({{signature.Add("key", 3, FactorKind::kWhole)}});
    return signature;
  }

  std::vector<Value> Gradient(const Backward& backward) const override {
    const Value dy = backward.output_gradients[0];
    return {dy.builder().Apply("Dropout", {dy, backward.inputs[1]}, backward.attributes), Value()};
  }

  // Philox's ten rounds serve four elements.
  Work WorkOf(const OpTypes& types) const override {
    return {16.0 * NumElements(types.inputs[0].shape), OperandBytes(types)};
  }

  void Evaluate(const Call& call, const std::vector<Array>& inputs,
                const std::vector<Array>& outputs) const override {
    const DropoutMask mask(inputs[1], call.attributes.Int("stream"), call.attributes.Float("rate"));
    // Seen as one dimension, the shard's indices are its row-major ones.
    const Shard flat{{call.input_shards[0].AtRow(mask.first_row()).Spans()}};
    const std::vector<int64_t> indices = flat.GlobalIndices(0);
    const auto x = inputs[0].values<double>();
    const auto y = outputs[0].values<double>();
    for (size_t i = 0; i < y.size(); ++i) y[i] = mask.Apply(x[i], indices[i]);
  }

  std::vector<Sample> Samples() const override {
    return {{{Floats({3, 5, 7}), Ints({3}, 0, 99)}, {{"rate", 0.3}, {"stream", 5}}},
            {{Floats({8, 32}), Ints({3}, 1e12, 2e12)}, {{"rate", 0.9}, {"stream", 0}}},
            {{Floats({}), Ints({3}, 0, 99)}, {{"rate", 0.1}, {"stream", 1}}}};
  }

  bool Differentiable(int input) const override { return input == 0; }
  bool MayOverwrite(int input) const override { return input == 0; }

  std::optional<Formula> AsFormula(const Call& call) const override {
    FormulaBuilder f(call);
    f.inputs = 1;  // The random key is no value.
    f.dropout = MaskOf(call);
    if (!f.dropout) return std::nullopt;
    return f.Yields({f.Add({FormulaBuilder::Kind::kDropout, {0}})});
  }
  bool IsFasterAsFormula() const override { return true; }
};

const bool kRegistered = RegisterOp("Dropout", std::make_unique<DropoutInfo>());

}  // namespace

Value Dropout(Value x, double rate, int64_t stream) {
  if (rate == 0) return x;
  return x.builder().Apply("Dropout", {x, x.builder().RandomKey()},
                           {{"rate", rate}, {"stream", stream}});
}

}  // namespace partita
