// Attention(q, k, v[, bias][, key][, document starts][, sinks]) -> (out, lse), where lse is each
// query's log-sum-exp, and
// AttentionGrad(q, k, v, out, lse, dout[, bias][, key][, document starts]) -> (dq, dk, dv[,
// dbias]). Operands are [batch, sequence, heads, width]; the bias is [batch, heads, queries, keys].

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

// Checks q, k, v and the optional inputs, and returns the types of out and lse.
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
  CheckForm(form, q.shape[1], k.shape[1]);
  if (at.document_starts) {
    ExpectType(inputs[*at.document_starts], {DType::kInt64, {q.shape[0], q.shape[1]}},
               "the list of document starts");
  }
  if (at.sinks) {
    ExpectType(inputs[*at.sinks], {AccumulatorOf(q.dtype), {q.shape[2]}}, "the list of sinks");
  }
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
  if (at.document_starts) signature.inputs.push_back({b, q});
  if (at.sinks) signature.inputs.push_back({heads});
  return signature;
}

// Documents count as one, since a plan is made without the data.
Work AttentionWork(const OpTypes& types, AttentionPass pass) {
  const AttentionDescription attention(pass, types);
  const double share = attention.ShareSeen();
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
    int64_t window = 0;
    bool has_documents = false;
    double cap = 0;
    bool has_sinks = false;
  };
  const std::vector<Case> cases = {
      {{2, 5, 4, 3}, {2, 5, 2, 3}, {}, true},
      {{2, 3, 2, 8}, {2, 7, 2, 8}},
      {{2, 4, 3, 5}, {2, 6, 1, 2}, {2, 1, 1, 6}},
      {{2, 5, 2, 4}, {2, 5, 2, 4}, {1, 2, 5, 5}, true},
      {{3, 5, 4, 2}, {3, 3, 2, 3}, {3, 4, 5, 3}, false, 0.25},
      {{2, 6, 2, 3}, {2, 4, 2, 3}, {}, true, 0.5},
      {{1, 3, 2, 4}, {1, 5, 1, 4}, {1, 1, 3, 1}, true},
      {{1, 70, 1, 2}, {1, 70, 1, 2}, {}, true},
      {.q = {2, 7, 2, 8}, .v = {2, 7, 1, 8}, .causal = true, .window = 3, .has_sinks = true},
      {.q = {2, 7, 4, 2},
       .v = {2, 7, 2, 2},
       .causal = true,
       .dropout = 0.25,
       .window = 4,
       .has_documents = true,
       .has_sinks = true},
      {.q = {2, 5, 2, 3},
       .v = {2, 6, 2, 2},
       .bias = {1, 2, 5, 6},
       .causal = true,
       .has_documents = true,
       .cap = 0.6}};
  std::vector<Sample> samples;
  for (const auto& [q, v, bias, causal, dropout, window, has_documents, cap, has_sinks] : cases) {
    Sample sample{{Floats(q), Floats({v[0], v[1], v[2], q[3]}), Floats(v)},
                  AttributesOf(AttentionForm{.scale = 0.7,
                                             .mask = {causal, window},
                                             .has_bias = !bias.empty(),
                                             .dropout = dropout,
                                             .dropout_stream = 3,
                                             .has_documents = has_documents,
                                             .cap = cap,
                                             .has_sinks = has_sinks})};
    if (!bias.empty()) sample.inputs.push_back(Floats(bias));
    if (dropout > 0) sample.inputs.push_back(Ints({3}, 0, 99));
    if (has_documents) sample.inputs.push_back(Ints({q[0], q[1]}, 0, 3));
    if (has_sinks) sample.inputs.push_back(Floats({q[2]}));
    samples.push_back(sample);
  }
  return samples;
}

// A sink is a key whose value is 0, so its score's gradient is minus its probability times the dot
// product of the output with its gradient.
Value SinksGradient(Value sinks, Value out, Value lse, Value dout) {
  const Value dots = ReduceSum(Cast(out, lse.dtype()) * Cast(dout, lse.dtype()), {3});
  return ReduceSum(-(Unary("Exp", sinks - lse) * dots), {0, 1});
}

class AttentionInfo : public OpInfo {
 public:
  std::string_view Summary() const override {
    return "Scaled dot-product attention, with grouped queries, a causal mask, a window, "
           "documents, "
           "a cap on the scores, a bias, sinks and dropout.";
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
    const Value out = backward.outputs[0];
    const Value lse = backward.outputs[1];
    const AttentionInputs at = AttentionFormOf(backward.attributes).InputsOf(kForward);
    const bool trains_bias = at.bias && backward.wanted[*at.bias];
    std::vector<Value> gradients;
    if (backward.wanted[0] || backward.wanted[1] || backward.wanted[2] || trains_bias) {
      std::vector<Value> inputs = backward.inputs;
      if (at.sinks) inputs.pop_back();
      inputs.insert(inputs.begin() + kForwardInputs, {out, lse, dout});
      Attributes attributes = backward.attributes;
      attributes.Set("bias_gradient", trains_bias);
      gradients = dout.builder().ApplyMany(ops::kAttentionGrad, inputs, attributes);
    }
    gradients.resize(backward.inputs.size());
    if (at.sinks && backward.wanted[*at.sinks]) {
      gradients[*at.sinks] = SinksGradient(backward.inputs[*at.sinks], out, lse, dout);
    }
    return gradients;
  }

  Work WorkOf(const OpTypes& types) const override { return AttentionWork(types, kForward); }

  void Evaluate(const Call& call, const std::vector<Array>& inputs,
                const std::vector<Array>& outputs) const override {
    EvaluateAttention(call, inputs, outputs);
  }

  std::vector<Sample> Samples() const override { return ForwardSamples(); }

  Autocast AutocastOf(const Attributes& attributes, int input) const override {
    const bool is_sinks = AttentionFormOf(attributes).InputsOf(kForward).sinks == input;
    return is_sinks ? Autocast::kHigh : Autocast::kLow;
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
      const AttentionInputs at = AttentionFormOf(attributes).InputsOf(kForward);
      const bool trains = at.bias && inputs[*at.bias].type.shape[2] > 1;
      attributes.Set("bias_gradient", trains);
      if (at.sinks) {
        inputs.pop_back();
        attributes.Set("has_sinks", 0);
      }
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
  if (options.document_starts) inputs.push_back(options.document_starts);
  if (options.sinks) inputs.push_back(options.sinks);
  const bool window_is_idle = options.causal && query.rank() == 4 && options.window >= query.dim(1);
  const AttentionForm form{.scale = options.scale,
                           .mask = {options.causal, window_is_idle ? 0 : options.window},
                           .has_bias = static_cast<bool>(options.bias),
                           .dropout = options.dropout,
                           .dropout_stream = options.dropout_stream,
                           .has_documents = static_cast<bool>(options.document_starts),
                           .cap = options.cap,
                           .has_sinks = static_cast<bool>(options.sinks)};
  return builder.ApplyMany(ops::kAttention, inputs, AttributesOf(form))[0];
}

AttentionOptions AttentionOptionsOf(const Attributes& attributes,
                                    const std::vector<Value>& inputs) {
  const AttentionForm form = AttentionFormOf(attributes);
  const AttentionInputs at = form.InputsOf(kForward);
  const auto input = [&](std::optional<int> place) { return place ? inputs[*place] : Value(); };
  return {.scale = form.scale,
          .causal = form.mask.causal,
          .bias = input(at.bias),
          .dropout = form.dropout,
          .dropout_stream = form.dropout_stream,
          .window = form.mask.window,
          .document_starts = input(at.document_starts),
          .cap = form.cap,
          .sinks = input(at.sinks)};
}

}  // namespace partita
