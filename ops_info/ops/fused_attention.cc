// AttentionPacked(qkv, ...) and AttentionPackedGrad(qkv, out, lse, dout, ...), with the optional
// inputs of Attention and AttentionGrad.
// The heads of qkv, and of its gradient, are the queries', the keys' and then the values'.

#include <string>
#include <utility>

#include "ops_info/attention_description.h"
#include "ops_info/op_names.h"
#include "ops_info/ops/checks.h"
#include "ops_info/ops/fused_info.h"

namespace partita {
namespace {

class PackedAttentionInfo : public FusedInfo {
 public:
  PackedAttentionInfo(std::string plain, std::string_view summary)
      : plain_(std::move(plain)), summary_(summary) {}

  std::string_view Summary() const override { return summary_; }

  std::vector<TensorType> Infer(const Attributes& attributes,
                                const std::vector<TensorType>& inputs) const override {
    std::vector<TensorType> outputs = InfoOf(plain_).Infer(attributes, Unpack(attributes, inputs));
    if (plain_ == "Attention") return outputs;
    outputs.erase(outputs.begin(), outputs.begin() + 2);
    outputs[0] = inputs[0];
    return outputs;
  }

  // The batch may be split, so that the registry's tests meet dropout on shards.
  Signature Factors(const OpTypes& types) const override {
    Signature signature = FusedInfo::Factors(types);
    if (AttentionFormOf(types.attributes).has_bias) return signature;
    signature = {};
    const int batch = signature.Add("b", types.inputs[0].shape[0]);
    const auto dims_of = [&](const TensorType& type) {
      Signature::Operand dims;
      for (const int64_t extent : type.shape) {
        const std::string name = fmt::format("d{}", signature.factors.size());
        const bool is_batch = dims.empty() && type.shape.size() > 1;
        dims.push_back({is_batch ? batch : signature.Add(name, extent, FactorKind::kWhole)});
      }
      return dims;
    };
    for (const TensorType& type : types.inputs) signature.inputs.push_back(dims_of(type));
    for (const TensorType& type : types.outputs) signature.outputs.push_back(dims_of(type));
    return signature;
  }

  Work WorkOf(const OpTypes& types) const override {
    return InfoOf(plain_).WorkOf(
        {types.attributes, Unpack(types.attributes, types.inputs), types.outputs});
  }

  std::vector<Sample> Samples() const override {
    std::vector<Sample> samples;
    for (Sample& sample : InfoOf(plain_).Samples()) {
      Shape& query = sample.inputs[0].type.shape;
      const Shape key = sample.inputs[1].type.shape;
      if (key != sample.inputs[2].type.shape || key[1] != query[1]) continue;
      sample.attributes.Set("query_heads", query[2]);
      query[2] += 2 * key[2];
      sample.inputs.erase(sample.inputs.begin() + 1, sample.inputs.begin() + 3);
      samples.push_back(std::move(sample));
    }
    Sample dropping = samples[0];
    dropping.attributes.Set("dropout", 0.25);
    dropping.inputs.push_back({{DType::kInt64, {3}}, 0, 99});
    samples.push_back(dropping);
    return samples;
  }

  Autocast AutocastOf(const Attributes& attributes, int input) const override {
    return InfoOf(plain_).AutocastOf(attributes, input + 2);
  }
  KernelFamily Family() const override { return KernelFamily::kAttention; }

 private:
  static std::vector<TensorType> Unpack(const Attributes& attributes,
                                        std::vector<TensorType> inputs) {
    if (inputs.empty()) ExpectCount(inputs, 1);
    ExpectNarrowFloat(inputs[0], "the packed input");
    ExpectRank(inputs[0], 4, "the packed input");
    const int64_t query_heads = attributes.Int("query_heads");
    const int64_t other_heads = inputs[0].shape[2] - query_heads;
    if (query_heads < 1 || other_heads < 2 || other_heads % 2 != 0) {
      throw InputError("{} does not hold {} query heads, and as many for keys as for values",
                       ToString(inputs[0]), query_heads);
    }
    TensorType key = inputs[0];
    key.shape[2] = other_heads / 2;
    inputs[0].shape[2] = query_heads;
    inputs.insert(inputs.begin() + 1, 2, key);
    return inputs;
  }

  std::string plain_;
  std::string_view summary_;
};

const bool kForwardRegistered =
    RegisterOp(ops::kAttentionPacked,
               std::make_unique<PackedAttentionInfo>(
                   "Attention", "Attention on queries, keys and values in one tensor."));
const bool kBackwardRegistered = RegisterOp(
    ops::kAttentionPackedGrad,
    std::make_unique<PackedAttentionInfo>("AttentionGrad", "The gradient of AttentionPacked."));

}  // namespace
}  // namespace partita
