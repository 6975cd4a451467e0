// Attention(q, k, v[, bias][, key]) -> (out, lse), where lse is each query's log-sum-exp, and
// AttentionGrad(q, k, v, out, lse, dout[, bias][, key]) -> (dq, dk, dv[, dbias]).
// Operands are [batch, sequence, heads, width]; the bias is [batch, heads, queries, keys].

#include <algorithm>

#include "ops_info/attention_description.h"
#include "ops_info/op_info.h"
#include "ops_info/op_names.h"
#include "ops_info/ops/attention_reference.h"
#include "ops_info/ops/checks.h"
#include "ops_info/ops/dims.h"
#include "ops_info/ops/dropout_mask.h"
#include "ops_info/ops/functions.h"
#include "ops_info/ops/sample_inputs.h"

namespace partita {
namespace {

constexpr int kForwardInputs = 3;  // q, k and v.
constexpr AttentionPass kForward = {};
constexpr AttentionPass kBackward = {.backward = true};

Shape ScoresShape(const Shape& q, const Shape& k) { return {q[0], q[2], q[1], k[1]}; }

// Checks q, k, v, the bias and the key, and returns the types of out and lse.
std::vector<TensorType> CheckOperands(const Attributes& attributes,
                                      const std::vector<TensorType>& inputs, AttentionPass pass) {
  const AttentionForm form = AttentionFormOf(attributes);
  const AttentionInputs at = form.InputsOf(pass);
  ExpectCount(inputs, at.count);
  const TensorType& q = inputs[0];
  const TensorType& k = inputs[1];
  const TensorType& v = inputs[2];
  ExpectFloat(q, "the query");
  ExpectRank(q, 4, "the query");
  ExpectRank(k, 4, "the key");
  ExpectRank(v, 4, "the value");
  ExpectType(k, {q.dtype, {q.shape[0], k.shape[1], k.shape[2], q.shape[3]}}, "the key");
  ExpectType(v, {q.dtype, {k.shape[0], k.shape[1], k.shape[2], v.shape[3]}}, "the value");
  if (k.shape[2] == 0 || q.shape[2] % k.shape[2] != 0) {
    throw InputError("{} query heads cannot share {} key heads evenly", q.shape[2], k.shape[2]);
  }
  if (at.bias) {
    const TensorType& bias = inputs[*at.bias];
    ExpectDType(bias, q.dtype, "the bias");
    ExpectRank(bias, 4, "the bias");
    ExpectBroadcastsTo(bias, ScoresShape(q.shape, k.shape), "the bias");
  }
  if (at.random_key) ExpectDropout(form.dropout, inputs[*at.random_key]);
  return {{q.dtype, {q.shape[0], q.shape[1], q.shape[2], v.shape[3]}},
          {AccumulatorOf(q.dtype), {q.shape[0], q.shape[1], q.shape[2]}}};
}

Signature ForwardSignature(const OpTypes& types, AttentionPass pass) {
  const AttentionInputs at = AttentionFormOf(types.attributes).InputsOf(pass);
  const Shape& q_shape = types.inputs[0].shape;
  const Shape& v_shape = types.inputs[2].shape;
  Signature signature;
  const Signature::Dim b = {signature.Add("b", q_shape[0])};
  const Signature::Dim q = {signature.Add("q", q_shape[1], FactorKind::kContiguous)};
  const Signature::Dim k = {signature.Add("k", v_shape[1], FactorKind::kWhole)};
  const Signature::Dim h = {signature.Add("h", v_shape[2])};
  const Signature::Dim d = {signature.Add("d", q_shape[3], FactorKind::kWhole)};
  const Signature::Dim e = {signature.Add("e", v_shape[3], FactorKind::kWhole)};
  Signature::Dim heads = h;
  if (q_shape[2] != v_shape[2]) heads.push_back(signature.Add("g", q_shape[2] / v_shape[2]));
  signature.inputs = {{b, q, heads, d}, {b, k, h, d}, {b, k, h, e}};
  signature.outputs = {{b, q, heads, e}, {b, q, heads}};
  if (at.bias) {
    signature.inputs.push_back(BroadcastDims(types.inputs[*at.bias].shape,
                                             ScoresShape(q_shape, v_shape), {b, heads, q, k}));
  }
  if (at.random_key) {
    signature.inputs.push_back({{signature.Add("key", 3, FactorKind::kWhole)}});
  }
  return signature;
}

Work AttentionWork(const OpTypes& types, AttentionPass pass) {
  const AttentionDescription attention(pass, types);
  const double share = attention.mask.ShareSeen(attention.queries, attention.keys);
  const double per_head = attention.key_products() + 1.0 * attention.value_products() *
                                                         attention.value_width /
                                                         std::max<int64_t>(attention.width, 1);
  const Work::Products all{share * per_head * attention.batch * attention.query_heads(),
                           attention.queries, attention.keys, attention.width,
                           Work::Products::Style::kFusedAttention};
  return {2 * all.count * all.m * all.n * all.k, OperandBytes(types), all};
}

std::vector<Sample> ForwardSamples() {
  struct Case {
    Shape q, v, bias;
    bool causal = false;
    double dropout = 0;
  };
  const std::vector<Case> cases = {{{2, 5, 4, 3}, {2, 5, 2, 3}, {}, true},
                                   {{2, 3, 2, 8}, {2, 7, 2, 8}},
                                   {{2, 4, 3, 5}, {2, 6, 1, 2}, {2, 1, 1, 6}},
                                   {{2, 5, 2, 4}, {2, 5, 2, 4}, {1, 2, 5, 5}, true},
                                   {{3, 5, 4, 2}, {3, 3, 2, 3}, {3, 4, 5, 3}, false, 0.25},
                                   {{2, 6, 2, 3}, {2, 4, 2, 3}, {}, true, 0.5},
                                   {{1, 3, 2, 4}, {1, 5, 1, 4}, {1, 1, 3, 1}, true},
                                   {{1, 70, 1, 2}, {1, 70, 1, 2}, {}, true}};
  std::vector<Sample> samples;
  for (const auto& [q, v, bias, causal, dropout] : cases) {
    Sample sample{{Floats(q), Floats({v[0], v[1], v[2], q[3]}), Floats(v)},
                  AttributesOf(AttentionForm{.scale = 0.7,
                                             .mask = {.causal = causal},
                                             .has_bias = !bias.empty(),
                                             .dropout = dropout,
                                             .dropout_stream = 3})};
    if (!bias.empty()) sample.inputs.push_back(Floats(bias));
    if (dropout > 0) sample.inputs.push_back(Ints({3}, 0, 99));
    samples.push_back(sample);
  }
  return samples;
}

class AttentionInfo : public OpInfo {
 public:
  std::string_view Summary() const override {
    return "Scaled dot-product attention, with grouped queries, a causal mask, a bias and dropout.";
  }

  std::vector<TensorType> Infer(const Attributes& attributes,
                                const std::vector<TensorType>& inputs) const override {
    return CheckOperands(attributes, inputs, kForward);
  }

  Signature Factors(const OpTypes& types) const override {
    return ForwardSignature(types, kForward);
  }

  std::vector<Value> Gradient(const Backward& backward) const override {
    PARTITA_CHECK(!backward.output_gradients[1]);  // Only AttentionGrad reads lse.
    const Value dout = backward.output_gradients[0];
    std::vector<Value> inputs = backward.inputs;
    inputs.insert(inputs.begin() + kForwardInputs,
                  {backward.outputs[0], backward.outputs[1], dout});
    Attributes attributes = backward.attributes;
    const std::optional<int> bias = AttentionFormOf(attributes).InputsOf(kForward).bias;
    attributes.Set("bias_gradient", bias && backward.wanted[*bias]);
    std::vector<Value> gradients = dout.builder().ApplyMany("AttentionGrad", inputs, attributes);
    gradients.resize(backward.inputs.size());
    return gradients;
  }

  Work WorkOf(const OpTypes& types) const override { return AttentionWork(types, kForward); }

  void Evaluate(const Call& call, const std::vector<Array>& inputs,
                const std::vector<Array>& outputs) const override {
    EvaluateAttention(call, inputs, outputs);
  }

  std::vector<Sample> Samples() const override { return ForwardSamples(); }

  Autocast AutocastOf(const Attributes& attributes, int input) const override {
    return Autocast::kLow;
  }
  KernelFamily Family() const override { return KernelFamily::kAttention; }
};

class AttentionGradInfo : public OpInfo {
 public:
  std::string_view Summary() const override {
    return "The gradients of Attention's queries, keys, values and bias.";
  }

  std::vector<TensorType> Infer(const Attributes& attributes,
                                const std::vector<TensorType>& inputs) const override {
    const std::vector<TensorType> results = CheckOperands(attributes, inputs, kBackward);
    ExpectType(inputs[3], results[0], "the output");
    ExpectType(inputs[4], results[1], "the log-sum-exp");
    ExpectType(inputs[5], results[0], "the output's gradient");
    std::vector<TensorType> gradients(inputs.begin(), inputs.begin() + kForwardInputs);
    if (attributes.Flag("bias_gradient")) {
      const std::optional<int> bias = AttentionFormOf(attributes).InputsOf(kBackward).bias;
      if (!bias) throw InputError("bias_gradient needs a bias");
      gradients.push_back(inputs[*bias]);
    }
    return gradients;
  }

  Signature Factors(const OpTypes& types) const override {
    Signature signature = ForwardSignature(types, kBackward);
    const std::vector<Signature::Operand> results = signature.outputs;
    signature.outputs = signature.inputs;
    signature.outputs.resize(types.outputs.size());
    signature.inputs.insert(signature.inputs.begin() + kForwardInputs,
                            {results[0], results[1], results[0]});
    return signature;
  }

  Work WorkOf(const OpTypes& types) const override { return AttentionWork(types, kBackward); }

  void Evaluate(const Call& call, const std::vector<Array>& inputs,
                const std::vector<Array>& outputs) const override {
    EvaluateAttentionGrad(call, inputs, outputs);
  }

  std::vector<Sample> Samples() const override {
    std::vector<Sample> samples = ForwardSamples();
    for (auto& [inputs, attributes] : samples) {
      Shape shape = inputs[0].type.shape;
      shape[3] = inputs[2].type.shape[3];
      // A bias along the keys alone is a padding mask, which does not train.
      const std::optional<int> bias = AttentionFormOf(attributes).InputsOf(kForward).bias;
      const bool trains = bias && inputs[*bias].type.shape[2] > 1;
      attributes.Set("bias_gradient", trains);
      inputs.insert(inputs.begin() + kForwardInputs,
                    {Floats(shape), Floats({shape[0], shape[1], shape[2]}, 1, 3), Floats(shape)});
    }
    return samples;
  }

  Autocast AutocastOf(const Attributes& attributes, int input) const override {
    return input == 4 ? Autocast::kHigh : Autocast::kLow;
  }
  KernelFamily Family() const override { return KernelFamily::kAttention; }
};

const bool kAttentionRegistered = RegisterOp(ops::kAttention, std::make_unique<AttentionInfo>());
const bool kAttentionGradRegistered =
    RegisterOp(ops::kAttentionGrad, std::make_unique<AttentionGradInfo>());

}  // namespace

Value Attention(Value query, Value key, Value value, const AttentionOptions& options) {
  GraphBuilder& builder = query.builder();
  std::vector<Value> inputs = {query, key, value};
  if (options.bias) {
    Shape shape = options.bias.shape();
    while (shape.size() < 4) shape.insert(shape.begin(), 1);
    inputs.push_back(Reshape(options.bias, shape));
  }
  if (options.dropout != 0) inputs.push_back(builder.RandomKey());
  const AttentionForm form{.scale = options.scale,
                           .mask = {.causal = options.causal},
                           .has_bias = static_cast<bool>(options.bias),
                           .dropout = options.dropout,
                           .dropout_stream = options.dropout_stream};
  return builder.ApplyMany(ops::kAttention, inputs, AttributesOf(form))[0];
}

AttentionOptions AttentionOptionsOf(const Attributes& attributes,
                                    const std::vector<Value>& inputs) {
  const AttentionForm form = AttentionFormOf(attributes);
  const AttentionInputs at = form.InputsOf(kForward);
  return {.scale = form.scale,
          .causal = form.mask.causal,
          .bias = at.bias ? inputs[*at.bias] : Value(),
          .dropout = form.dropout,
          .dropout_stream = form.dropout_stream};
}

}  // namespace partita
