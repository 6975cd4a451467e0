#include "ops_info/attention_description.h"

#include <algorithm>
#include <cmath>

#include "graph/error.h"
#include "ops_info/op_names.h"

namespace partita {
namespace {

constexpr const char* kPricedFirstQuery = "priced_first_query";

}  // namespace

AttentionPass AttentionPassOf(std::string_view op) {
  if (op == ops::kAttention) return {};
  if (op == ops::kAttentionGrad) return {.backward = true};
  if (op == ops::kAttentionPacked) return {.packed = true};
  PARTITA_CHECK(op == ops::kAttentionPackedGrad);
  return {.backward = true, .packed = true};
}

AttentionInputs AttentionForm::InputsOf(AttentionPass pass) const {
  // q, k and v; for the gradient also out, lse and dout.
  AttentionInputs inputs{.count = (pass.packed ? 1 : 3) + (pass.backward ? 3 : 0)};
  if (has_bias) inputs.bias = inputs.count++;
  if (drops()) inputs.random_key = inputs.count++;
  if (has_documents) inputs.document_starts = inputs.count++;
  if (has_sinks && !pass.backward) inputs.sinks = inputs.count++;
  return inputs;
}

void CheckForm(const AttentionForm& form, int64_t queries, int64_t keys) {
  if (!(form.cap >= 0) || std::isinf(form.cap)) {
    throw InputError("the cap on the scores is {}, but must be finite and at least 0", form.cap);
  }
  if (form.mask.window < 0) {
    throw InputError("the window is {}, but must be at least 0", form.mask.window);
  }
  if (form.mask.window == 0 && !form.has_documents) return;
  if (!form.mask.causal) throw InputError("a window or documents need a causal mask");
  if (queries > keys) {
    throw InputError("with a window or documents, {} queries need as many keys, not {}", queries,
                     keys);
  }
}

Attributes AttributesOf(const AttentionForm& form) {
  Attributes attributes = {{"scale", form.scale},
                           {"causal", form.mask.causal},
                           {"has_bias", form.has_bias},
                           {"dropout", form.dropout},
                           {"stream", form.dropout_stream}};
  if (form.mask.window != 0) attributes.Set("window", form.mask.window);
  if (form.has_documents) attributes.Set("has_documents", 1);
  if (form.cap != 0) attributes.Set("cap", form.cap);
  if (form.has_sinks) attributes.Set("has_sinks", 1);
  return attributes;
}

AttentionForm AttentionFormOf(const Attributes& attributes) {
  AttentionForm form{.scale = attributes.Float("scale"),
                     .mask = {.causal = attributes.Flag("causal")},
                     .has_bias = attributes.Flag("has_bias"),
                     .dropout = attributes.Float("dropout"),
                     .has_documents = attributes.Flag("has_documents"),
                     .has_sinks = attributes.Flag("has_sinks")};
  if (attributes.Has("window")) form.mask.window = attributes.Int("window");
  if (attributes.Has("cap")) form.cap = attributes.Float("cap");
  if (form.drops()) form.dropout_stream = attributes.Int("stream");
  return form;
}

AttentionDescription::AttentionDescription(AttentionPass pass, const OpTypes& types)
    : AttentionForm(AttentionFormOf(types.attributes)),
      AttentionPass(pass),
      input_at(InputsOf(pass)),
      dtype(types.inputs[0].dtype),
      trains_bias(backward && types.attributes.Flag("bias_gradient")) {
  const Shape& q = types.inputs[0].shape;
  const Shape& v = types.inputs[packed ? 0 : 2].shape;
  const int64_t heads = packed ? types.attributes.Int("query_heads") : q[2];
  batch = q[0];
  queries = q[1];
  keys = v[1];
  key_heads = packed ? (q[2] - heads) / 2 : v[2];
  group = heads / std::max<int64_t>(key_heads, 1);
  width = q[3];
  value_width = v[3];
  if (input_at.bias) bias = types.inputs[*input_at.bias].shape;
  const Attributes& attributes = types.attributes;
  priced_first_query = attributes.Has(kPricedFirstQuery) ? attributes.Int(kPricedFirstQuery)
                                                         : std::max<int64_t>(keys - queries, 0);
  is_repeatable = attributes.Has("may_vary") && !attributes.Flag("may_vary");
}

double AttentionDescription::ShareSeen() const {
  if (!mask.causal || priced_first_query >= keys) return 1;
  const int64_t seen = std::min(priced_first_query + queries, keys);
  return mask.ShareSeen(queries, seen) * seen / keys;
}

void PriceQueriesFrom(int64_t first_query, Attributes& attributes) {
  attributes.Set(kPricedFirstQuery, first_query);
}

}  // namespace partita
