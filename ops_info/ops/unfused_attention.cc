#include <cmath>

#include "ops_info/attention_description.h"
#include "ops_info/ops/checks.h"
#include "ops_info/ops/functions.h"

namespace partita {
namespace {

// The keys after each query, and those before its window or its document.
Value HideKeys(Value scores, const AttentionOptions& options) {
  GraphBuilder& builder = scores.builder();
  const Value queries = Reshape(Iota(builder, scores.dim(2)), {scores.dim(2), 1});
  const Value keys = Iota(builder, scores.dim(3));
  Value hidden = Binary("Less", queries, keys);
  if (options.window != 0) {
    hidden = Binary("Or", hidden, Binary("LessOrEqual", keys, queries - options.window));
  }
  if (options.document_starts) {
    ExpectType(options.document_starts.tensor().type(),
               {DType::kInt64, {scores.dim(0), scores.dim(2)}}, "the list of document starts");
    const Value starts = Reshape(options.document_starts, {scores.dim(0), 1, scores.dim(2), 1});
    hidden = Binary("Or", hidden, Binary("Less", keys, starts));
  }
  return Where(hidden, ScalarLike(scores, -INFINITY), scores);
}

// As the scores of one more key.
Value WithSinks(Value scores, Value sinks) {
  const int64_t heads = scores.dim(1);
  ExpectType(sinks.tensor().type(), {AccumulatorOf(scores.dtype()), {heads}}, "the list of sinks");
  const Value column = Reshape(Cast(sinks, scores.dtype()), {1, heads, 1, 1});
  return Concat({scores, Expand(column, {scores.dim(0), heads, scores.dim(2), 1})}, 3);
}

// Zeros for a row that is all -inf, where Softmax and its gradient would give NaN.
Value SoftmaxOrZeros(Value scores) {
  const Value largest = ReduceMax(scores, {-1}, /*keep_dims=*/true);
  const Value is_blind = Binary("Equal", largest, ScalarLike(scores, -INFINITY));
  const Value zero = ScalarLike(scores, 0);
  return Where(is_blind, zero, Softmax(Where(is_blind, zero, scores), -1));
}

}  // namespace

Value UnfusedAttention(Value query, Value key, Value value, const AttentionOptions& options) {
  ExpectRank(query.tensor().type(), 4, "the query");
  ExpectRank(key.tensor().type(), 4, "the key");
  ExpectRank(value.tensor().type(), 4, "the value");
  const int64_t batch = query.dim(0);
  const int64_t queries = query.dim(1);
  const int64_t heads = query.dim(2);
  const int64_t keys = key.dim(1);
  const int64_t key_heads = key.dim(2);
  if (key_heads == 0 || heads % key_heads != 0) {
    throw InputError("{} query heads cannot share {} key heads evenly", heads, key_heads);
  }
  const int64_t group = heads / key_heads;
  CheckForm({.mask = {options.causal, options.window},
             .has_documents = static_cast<bool>(options.document_starts),
             .cap = options.cap},
            queries, keys);

  const Value grouped =
      Reshape(query * options.scale, {batch, queries, key_heads, group, query.dim(3)});
  Value scores =
      Reshape(Einsum("bqhgd,bkhd->bhgqk", {grouped, key}), {batch, heads, queries, keys});
  if (options.cap != 0) scores = Unary("Tanh", scores / options.cap) * options.cap;
  if (options.bias) {
    ExpectBroadcastsTo(options.bias.tensor().type(), scores.shape(), "the bias");
    scores = scores + options.bias;
  }
  if (options.causal) scores = HideKeys(scores, options);
  if (options.sinks) scores = WithSinks(scores, options.sinks);
  Value weights = options.bias ? SoftmaxOrZeros(scores) : Softmax(scores, -1);
  if (options.sinks) weights = Slice(weights, 3, 0, keys);
  weights = Dropout(weights, options.dropout, options.dropout_stream);
  weights = Reshape(weights, {batch, key_heads, group, queries, keys});
  return Reshape(Einsum("bhgqk,bkhe->bqhge", {weights, value}),
                 {batch, queries, heads, value.dim(3)});
}

}  // namespace partita
